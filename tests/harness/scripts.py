"""Steers a job through the hook in its fork server, so that a fault lands on a known step."""

import json
import tempfile
from pathlib import Path

from tests.harness.processes import until


class Script:
    """`action` happens before step `at`, on `rank`. A hold lasts until a release or a request to stop, once."""

    def __init__(self, parent, **script):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.name = f"script:{self.folder}"
        self.change(**script)

    def change(self, **script):
        (self.folder / "next.json").write_text(json.dumps(script))
        (self.folder / "next.json").replace(self.folder / "script.json")

    def await_hold(self, seconds=60):
        """The pid of the rank that is held."""
        held = self.folder / "held"
        return int(until(lambda: held.exists() and held.read_text(), seconds, what="the job to reach its hold"))

    def release(self):
        (self.folder / "released").touch()

    def steps(self):
        """Each step that rank 0 has begun, over all attempts."""
        steps = self.folder / "steps"
        return [int(line) for line in steps.read_text().split()] if steps.exists() else []
