"""What a command's exit means for its job."""

import re
import signal
from collections.abc import Sequence

from paceline.states import Outcome
from paceline_worker.messages import Ended

SHOWN_LINES = 20
SHOWN_CHARACTERS = 1700
_LAUNCHER_SUMMARY = re.compile(r"elastic/multiprocessing/api\.py:\d+\] (failed \(exitcode|Sending process)")
"""From here on torchrun prints its own traceback, which hides the script's."""
_KILLED_RANK = re.compile(r"failed \(exitcode: -9\)|terminated with (signal SIGKILL|code -9)")
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|DistNetworkError|ncclRemoteError|remote process exited|Read error \["
)


def ending_of(code: int, lines: Sequence[str], node: int, nodes: int) -> Ended:
    """For a command that was not asked to stop. `lines` are the last that it printed."""
    if code == 0:
        return Ended(outcome=Outcome.FINISHED)
    where = f" on node {node}" if nodes > 1 else ""
    if was_killed(code, lines):
        return Ended(outcome=Outcome.KILLED, message=f"its command was killed{where}, as happens when memory runs out")
    summary = next((number for number, line in enumerate(lines) if _LAUNCHER_SUMMARY.search(line)), 0)
    last = "\n".join((lines[:summary] or lines)[-SHOWN_LINES:])[-SHOWN_CHARACTERS:]
    if nodes > 1 and _LOST_PEER.search(last):
        return Ended(outcome=Outcome.CUT_OFF, message=f"node {node} lost touch with the others")
    how = f"died ({signal.strsignal(code - 128)})" if 128 < code < 128 + 32 else f"exited with status {code}"
    shown = f" Its last lines were:\n{last}" if last else " It printed nothing."
    return Ended(outcome=Outcome.FAILED, error_kind="user_code", message=f"The command {how}{where}.{shown}")


def was_killed(code: int, lines: Sequence[str]) -> bool:
    return code == 128 + signal.SIGKILL or (code != 0 and any(map(_KILLED_RANK.search, lines)))
