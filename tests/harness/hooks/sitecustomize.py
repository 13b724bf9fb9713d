"""Python imports this at start when its folder is on PYTHONPATH. In a fork server, it lets a test steer a job.

A job named `script:FOLDER` follows FOLDER/script.json, as tests/harness/scripts.py writes it. No step's
arithmetic is touched, and other jobs run as they are.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def follow(script, folder, run):
    first = run._group.rank == 0
    if first:
        with (folder / "steps").open("a") as steps:
            steps.write(f"{run.step}\n")
    time.sleep(script.get("sleep", 0))
    if script.get("forget_optimizer"):
        for part in run._optimizers.values():
            part.optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"state": {}})
    if run.step != script.get("at") or run._group.rank != script.get("rank", 0):
        return
    if script["action"] == "raise":
        raise ZeroDivisionError("the script's own fault")
    if script["action"] == "allocate":
        sys.modules["torch"].empty(1 << 50)
    if script["action"] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if script["action"] == "print":
        print(script["text"])
    if script["action"] in ("hold", "spawn") and not (folder / "held").exists():
        if script["action"] == "spawn":
            for own_session in (False, True):
                subprocess.Popen(["sleep", "600"], start_new_session=own_session)
        (folder / "held").write_text(str(os.getpid()))
        while not (folder / "released").exists() and not run._flags()[0]:
            time.sleep(0.01)


def install():
    from paceline_trainers.engine.train_state import TrainState

    original = TrainState.step

    def step(state, *arguments):
        if (name := state.run._spec.name or "").startswith("script:"):
            folder = Path(name.removeprefix("script:"))
            follow(json.loads((folder / "script.json").read_text()), folder, state.run)
        original(state, *arguments)

    TrainState.step = step


if "paceline_worker.runtime.server" in sys.orig_argv:
    install()
