"""The script that the chaos test runs on each of a job's workers. It fails if it ever gets back a torn folder."""

import hashlib
import os
import sys
import time

from paceline import job

STEPS = 200


def chain(steps):
    link = b""
    for _ in range(steps):
        link = hashlib.sha256(link).digest()
    return link


def main():
    output, node = job.output(), os.environ["PET_NODE_RANK"]
    done = int((output / "step").read_text()) if (output / "step").exists() else 0
    if any(path.read_bytes() != chain(done) for path in output.glob("link-*")):
        sys.exit("the folder is torn")
    link = chain(done)
    for step in range(done + 1, STEPS + 1):
        link = hashlib.sha256(link).digest()
        # Every step writes, so the folder is torn most of the time. A node may have several links to its name.
        for number in range(int(node), 3, int(os.environ["PET_NNODES"])):
            (output / f"link-{number}").write_bytes(link)
        time.sleep(0.1)
        if node == "0":
            (output / "step").write_text(str(step))
        job.report({"link": link[0]}, step=step, total_steps=STEPS)
        stop = job.should_stop()
        if stop or step % 10 == 0:
            job.save(step)
        if stop:
            return


if __name__ == "__main__":
    main()
