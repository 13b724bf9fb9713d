"""A user's own script. Its first attempt waits at step 3 to be paused, and a later one goes on from its files."""

import hashlib
import json
import os
import time
from pathlib import Path

from paceline import job

saved = job.output() / "state" / "walk.json"
saved.parent.mkdir(exist_ok=True)
steps = json.loads(saved.read_text()) if saved.exists() else []
for step in range(len(steps) + 1, 6):
    secret = hashlib.sha256(os.environ["API_KEY"].encode()).hexdigest()
    inputs = sorted(path.name for path in Path(os.environ["PACELINE_INPUT_DAYS"]).iterdir())
    steps.append({"attempt": os.environ["PACELINE_ATTEMPT"], "secret": secret, "inputs": inputs})
    saved.write_text(json.dumps(steps))
    (job.output() / f"step-{step}.txt").write_text(os.environ["GREETING"])
    job.report({"val/loss": 1 / step}, step, epoch=step, total_steps=5)
    job.save(step)
    if step == 3:
        while not job.should_stop():
            time.sleep(0.05)
        break
