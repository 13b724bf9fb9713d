"""Which of a script's checkpoints is the best, and which trial of a sweep wins."""

import pytest

from tests.e2e.commands import output_of, python
from tests.e2e.specs import story
from tests.harness.processes import until
from tests.harness.results import succeed, train

LOSSES = "for step, loss in enumerate([0.9, 0.1, 0.5, 0.6, 0.7, 0.8], 1):\n    (out / 'model').write_text(str(loss))\n"
PRINTED = {"metrics": {"val/loss": r"loss (\S+)"}}


@pytest.mark.parametrize(
    ("body", "more"),
    [
        ("job.report({'val/loss': loss}, step=step); job.save(step)", {}),
        ("job.save(step); job.report({'val/loss': loss}, step=step); time.sleep(0.3)", {}),
        ("job.report({'val/loss': loss}); job.report({'val/accuracy': 1}); job.save()", {}),
        ("print('loss', loss); job.save(step)", PRINTED),
        ("job.report({'val/loss': 1 / step, 'f1': -loss}, step=step); job.save(step)", {"best": "f1"}),
    ],
    ids=["reported", "reported-after-the-save", "no-steps", "printed", "best"],
)
def test_the_best_checkpoint_is_the_one_with_the_best_value_at_its_step(client, body, more):
    job = train(client, python(f"{LOSSES}    {body}", **more))
    assert [output_of(client, job["id"], which)["model"] for which in ("best", "latest")] == [b"0.1", b"0.8"]


def test_the_best_is_not_forgotten_in_a_later_attempt_and_gets_what_was_written_at_the_end(client):
    source = """
        for step, loss in [(1, 0.5), (2, 0.1), (3, 0.4)] if attempt == 1 else [(4, 0.3), (5, 0.2)]:
            (out / "model").write_text(str(loss))
            job.report({"val/loss": loss}, step=step)
            job.save(step)
        os.kill(os.getpid(), 9) if attempt == 1 else (out / "exported.onnx").write_text("0.2")
    """
    job, both = train(client, python(source, checkpoint={"keep_last": 1})), {"model": b"0.1", "exported.onnx": b"0.2"}
    assert (output_of(client, job["id"], "best"), job["best_metrics"]) == (both, {"val/loss": 0.1})
    assert "such as exported.onnx. `--checkpoint latest` downloads the last state" in story(client, job["id"])


def test_a_checkpoint_from_before_the_model_was_written_is_never_the_best(client, tmp_path):
    source = """
        (out / "curve.png").write_text("a plot")
        print("loss 0.1")
        time.sleep(2)
        while not os.path.exists(os.environ["GO"]):
            time.sleep(0.05)
        print("loss 0.5")
        (out / "model").write_text("weights" * 100)
    """
    job = client.submit(python(source, checkpoint={"every_seconds": 0.4}, env={"GO": str(tmp_path / "go")}, **PRINTED))
    until(lambda: client.checkpoints(job["id"]))
    (tmp_path / "go").touch()
    succeed(client, job["id"])
    assert [each["metrics"] for each in client.checkpoints(job["id"])] == [{"val/loss": 0.1}, {"val/loss": 0.5}]
    assert "model" in output_of(client, job["id"], "best")


def trials_of(client, spec, values):
    spec = spec | PRINTED | {"sweep": {"search": "grid", "parameters": {"env.CHOICE": values}}}
    sweep = client.wait(client.submit(spec)["id"], 90)
    return sweep, {each["parameters"]["env.CHOICE"]: each["values"] for each in sweep["trials"]}


def test_a_trial_is_worth_the_model_that_it_has_stored(client):
    source = """
        choice = os.environ["CHOICE"]
        first, last = {"overfits": (0.1, 0.9), "steady": (0.4, 0.25), "keeps-its-best": (0.2, 0.6)}[choice]
        print("loss", first)
        (out / "model").write_text(str(first))
        time.sleep(4)  # a line's time is when the worker reads it, which a busy one does late
        if choice == "overfits":  # quick epochs, in one write
            sys.stdout.write("loss 0.15\\nloss 0.5\\nloss 0.9\\n")
        else:
            print("loss", last)
        if choice != "keeps-its-best":
            (out / "model").write_text(str(last))
    """
    sweep, values = trials_of(client, python(source), ["overfits", "steady", "keeps-its-best"])
    assert values == {"overfits": [0.9], "steady": [0.25], "keeps-its-best": [0.2]}
    assert output_of(client, sweep["best_job"], "best") == {"model": b"0.2"}


def test_a_swept_variable_reaches_a_list_of_words(client):
    _, values = trials_of(client, {"command": ["echo", "loss", "$CHOICE"]}, ["0.9", "0.1"])
    assert values == {"0.9": [0.9], "0.1": [0.1]}
