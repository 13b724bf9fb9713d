"""Decisions, from a real rank to the user."""

from tests.e2e.specs import WINE
from tests.harness.results import result_of, train
from tests.harness.services import paceline
from tests.trainers.jobs import written

GREEDY = """
import gc
from paceline_worker import messages
from paceline_worker.processes import Rank

def network(shape, outputs):
    (rank,) = [each for each in gc.get_objects() if type(each) is Rank]
    rank.channel.send(messages.DecisionsReport(decided={"priority": {"value": 9, "reason": "mine"}}))
    return __import__("torch").nn.Linear(shape[0], outputs)
"""


def test_a_table_job_says_what_was_decided_and_its_spec_before_and_after_gives_the_same_model(
    service, client, tmp_path
):
    (table := tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n / 7},{n % 9 > 3}\n" for n in range(40)))
    preview = client.dry_run({"trainer": "supervised", "data": {"train": table, "split": "random"}, "epochs": 2})
    job = train(client, preview)
    assert (preview["batch_size"], job["spec"]["batch_size"], job["spec"]["early_stopping"]["patience"]) == (
        "auto",
        32,
        4,
    )
    assert "epochs" not in job["decided"]
    assert (
        "batch_size: 32 (suits a table of 36 training rows)"
        in paceline("status", job["id"], environment=service.environment).stdout
    )
    again = train(client, job["spec"])
    assert (again["decided"], result_of(client, again["id"])) == ({}, result_of(client, job["id"]))


def test_own_code_cannot_decide_its_priority(client, tmp_path):
    own = {"trainer": {"kind": "supervised", "network": "greedy:network"}}
    job = client.wait(client.submit(WINE | own | {"code": written({"greedy.py": GREEDY}, tmp_path)})["id"], 120)
    assert (job["error"]["kind"], job["spec"]["priority"]) == ("user_code", 0)
    assert "cannot change its own data, secrets or resources" in job["error"]["message"]
