"""Notices a script that was given its checkpoint back, and trains from the beginning all the same."""

from typing import Any

from paceline_worker.messages import EventReport
from paceline_worker.workload import Resumed


class RestartWatch:
    def __init__(self, resumed: Resumed, has_resume_command: bool) -> None:
        counts = resumed.details.get("counts", {})
        self._first: dict[str, int] = dict(counts.get("first", {}))
        """The first step and the first epoch that the job ever reported."""
        self._last: dict[str, int] = dict(counts.get("last", {"step": resumed.step}))
        self._stored = dict(self._last)
        """The last that it had reported by the checkpoint, of those that this attempt has not reported yet."""
        self._has_resume_command = has_resume_command

    def note(self, unit: str, count: int) -> EventReport | None:
        """Takes each step or epoch that the script itself has numbered."""
        stored, self._last[unit] = self._stored.pop(unit, 0), count
        first = self._first.setdefault(unit, count) if unit in self._first or not stored else -1
        # A script that does resume repeats the steps since it last wrote, which may be half of them.
        if not (count < stored / 4 or (count <= first < stored)):
            return None
        self._stored.clear()
        remedy = "Check that `resume_command` makes it load its checkpoint."
        if not self._has_resume_command:
            remedy = "If it resumes only when it is told to, give that command as `resume_command`."
        message = (
            f"The script reported {unit} {count}, though its checkpoint is from {unit} {stored}, so it seems to have "
            f"started again. {remedy} That checkpoint is kept until a later one passes it."
        )
        return EventReport(kind="restarted", message=message, step=count if unit == "step" else None)

    @property
    def counts(self) -> dict[str, Any]:
        return {"first": self._first, "last": self._last}
