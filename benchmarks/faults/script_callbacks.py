"""The Lightning and Hugging Face examples: undisturbed, and killed with SIGKILL and then preempted in mid-run.

It installs their packages. It exits with 1 if an attempt started over, or the disturbed run ended with other bits.
"""

import argparse
import io
import sys

import safetensors.torch
import torch

from benchmarks.setting import embedded
from tests.e2e.commands import output_of
from tests.harness.compose import ROOT
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import ranks_of

WEIGHTS = {
    "lightning": lambda files: torch.load(io.BytesIO(files["last.ckpt"]), weights_only=True)["state_dict"],
    "hugging-face": lambda files: safetensors.torch.load(files["bert/model.safetensors"]),
}


def disturbed(service, spec):
    client = service.client
    job_id = client.submit(spec)["id"]

    def await_progress(attempt, share):
        def is_there():
            job = client.job(job_id)
            assert not job["finished_at"], (job["error"], client.logs(job_id)[-30:])
            progress = job["progress"]
            return job["attempt"] == attempt and progress["step"] > share * (progress["total_steps"] or sys.maxsize)

        until(lambda: is_there() and client.checkpoints(job_id), 900)

    await_progress(1, 0.2)
    (script,) = (each for each in ranks_of(service.process) if each.cmdline()[1:2] == ["train.py"])
    script.kill()
    await_progress(2, 0.5)
    train(client, {"command": "true", "priority": 1})
    return succeed(client, job_id, 900)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", nargs="*", default=list(WEIGHTS))
    started_over = differs = False
    with embedded("--devices", 1, "--accelerator", "cpu", PACELINE_ALLOW_USER_CODE="sandboxed") as service:
        client = service.client
        for name in parser.parse_args().examples:
            spec = ROOT / "examples/scripts" / name / "job.yaml"
            jobs = [train(client, spec, 900), disturbed(service, spec)]
            calm, shaken = (WEIGHTS[name](output_of(client, job["id"])) for job in jobs)
            difference = max(float((calm[key] - shaken[key]).abs().max()) for key in calm)
            differs |= difference != 0
            attempts = [
                (each["first_step"], each["last_step"], each["outcome"]) for each in client.attempts(jobs[1]["id"])
            ]
            # Not only by Paceline's account: a script that starts over reports its first steps again.
            started_over |= len(attempts) != 3 or attempts[2][1] != jobs[0]["progress"]["step"]
            started_over |= resent(client, jobs[1]["id"], attempts[1][0])
            print(f"{name}, with {', '.join(each for each in jobs[0]['packages'] if each.startswith(('li', 'tr')))}")
            print(f"  attempts, from step to step: {attempts}")
            print(
                f"  val/accuracy {[job['metrics']['val/accuracy'] for job in jobs]}; weights differ by {difference:g}"
            )
    return started_over or differs


def resent(client, job_id, step):
    """Whether a point before `step` was written after a later one."""
    order = [data["step"] for name, data in client.stream(job_id, "metrics") if name == "metrics"]
    early = [each for each in order if each < step]
    return order[: len(early)] != early or len(order) == len(early)


if __name__ == "__main__":
    sys.exit(main())
