"""A job in an image has the limits that it has without one. Each line stops by itself at a small bound."""

import pytest

pytestmark = pytest.mark.slow

WAIT = "read -t 40 <> <(:)"
GREEDY = {
    f"x=aaaa; for _ in {{1..25}}; do x=$x$x; done; {WAIT}": "out_of_memory",
    f"for _ in {{1..150}}; do {WAIT} & done; wait": "process_limit",
    f"for n in {{1..30}}; do printf %1000000s > /tmp/$n; done; {WAIT}": "disk_limit",
    f"for n in {{1..30}}; do printf %1000000s > /$n; done; {WAIT}": "disk_limit",
}


@pytest.mark.thorough
def test_scripts_in_an_image_fail_at_their_limits_and_one_that_is_paused_for_its_cores_succeeds(lab, with_bash):
    caps = {"memory": "100MB", "processes": 100, "disk": "10MB", "cpus": 1}
    spinning = "for _ in 1 2 3; do (while ((SECONDS < 3)); do :; done) & done; wait"
    specs = ({"image": with_bash, "command": line, "resources": caps} for line in [*GREEDY, spinning])
    jobs = [lab.client.wait(job["id"], 90) for job in list(map(lab.client.submit, specs))]
    assert [job["error"] and job["error"]["kind"] for job in jobs] == [*GREEDY.values(), None]
