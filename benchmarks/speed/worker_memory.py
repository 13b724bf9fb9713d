"""The memory of an API, a worker and its fork server over 1,000 tiny jobs. From the 500th on, none may grow by 2%."""

import sys

import psutil

from benchmarks.setting import cluster
from tests.e2e.specs import WINE
from tests.harness.processes import until
from tests.harness.results import succeed
from tests.harness.services import ranks_of

MARKS = (0, 100, 500, 1_000)
AT_ONCE = 20
GROWTH = 1.02


def main():
    with cluster() as service:
        client, (api,), (worker,) = service.client, service.apis, service.workers.values()
        (server,) = worker.descendants()
        processes = {
            "API": psutil.Process(api.popen.pid),
            "worker": psutil.Process(worker.popen.pid),
            "fork server": server,
        }
        print("PSS in MiB, which divides a shared page among its users; then the open files and the threads")
        done, sizes = 0, []
        for mark in MARKS:
            while done < mark:
                for job_id in [client.submit(WINE)["id"] for _ in range(AT_ONCE)]:
                    succeed(client, job_id)
                done += AT_ONCE
            until(lambda: not ranks_of(worker))
            sizes.append({name: each.memory_full_info().pss / 2**20 for name, each in processes.items()})
            parts = [
                f"{name} {sizes[-1][name]:.1f} ({each.num_fds()}, {each.num_threads()})"
                for name, each in processes.items()
            ]
            print(f"after {done:,} jobs: {'; '.join(parts)}; in all {sum(sizes[-1].values()):.0f}", flush=True)
    return any(sizes[-1][name] > GROWTH * sizes[-2][name] for name in processes)


if __name__ == "__main__":
    sys.exit(main())
