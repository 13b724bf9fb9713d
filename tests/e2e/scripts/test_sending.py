"""What leaves the user's folder with a job, and what comes back into it."""

import json
import re

import pytest

from paceline.client import LeftBehindWarning
from tests.e2e.commands import folder_of, log
from tests.harness.services import paceline

SCRIPT = """
    import os
    print(sorted(os.listdir()), os.listdir("logs"))
    for name in ("a.txt", "train.py"):
        open(os.path.join(os.environ["PACELINE_OUTPUT"], name), "w").write("from the job")
"""


def test_run_names_what_stays_behind_and_replaces_nothing_of_the_users(service, tmp_path):
    def command(*words, **options):
        return paceline(*words, environment=service.environment, cwd=folder, **options)

    folder = folder_of({"train.py": SCRIPT, ".env": "TOKEN=x"}, tmp_path)
    (folder / "logs").mkdir()
    before = (folder / "train.py").read_text()
    said = command("run", "--out", ".", "--", "python", "train.py", check=False).stderr
    assert "as they look like credentials: .env." in said
    assert ((folder / "train.py").read_text(), (folder / "a.txt").exists()) == (before, False)
    remedy = re.search(r"`paceline (download (\S+) --out \. --force)`", said)
    assert "['logs', 'train.py'] []" in log(service.client, remedy[2])[0].replace("'.paceline', ", "")
    command(*remedy[1].split())
    assert (folder / "train.py").read_text() == "from the job"

    (folder / "a.txt").unlink()
    (folder / "key.json").write_text(json.dumps({"type": "service_account", "private_key": "x"}))
    with pytest.warns(LeftBehindWarning, match=r"\.env, key\.json\."):
        job = service.client.resume(remedy[2], code=folder)
    service.client.wait(job["id"])
    code = next(each for each in service.client.datasets() if each["id"] == job["spec"]["code"])
    assert {each["name"] for each in code["files"]}.isdisjoint([".env", "key.json"])
