import pytest

from paceline.errors import PacelineError
from paceline.spec import SpecError, parse_job
from paceline.spec.resources import parse_labels


def resources(command="true", **given):
    return parse_job({"command": command, "resources": given}).model_dump(mode="json")["resources"]


@pytest.mark.parametrize(
    ("written", "size"),
    [("64GB", 64 * 10**9), ("64 g", 64 * 10**9), ("64Gi", 64 << 30), ("1.5GiB", 3 << 29), (10**9, 10**9)],
)
def test_a_size_may_be_written_in_any_usual_way(written, size):
    assert resources(memory=written)["memory"] == size


@pytest.mark.parametrize("written", [64, "64", "lots", True, -1, "1e400GB", "9" * 400 + "GB", float("inf"), [1]])
def test_a_size_with_no_unit_or_no_sense_is_refused(written):
    with pytest.raises(SpecError, match=r"resources\.gpu_memory: .* such as 64GB"):
        resources(gpu_memory=written)


def test_a_label_may_be_what_yaml_makes_of_a_word():
    required = resources(require={"GPU": ["H100", 4090], "spot": False, "rack": 0})["require"]
    assert required == {"gpu": ["H100", "4090"], "spot": ["false"], "rack": ["0"]}


def test_only_a_script_may_take_no_device():
    assert resources(devices=0)["devices"] == 0
    for job in ({"trainer": "supervised", "data": "builtin:wine"}, {"predict": {"job": "job-1", "data": "rows"}}):
        with pytest.raises(SpecError, match="only a script"):
            parse_job(job | {"resources": {"devices": 0}})


@pytest.mark.parametrize(
    ("command", "most"),
    [
        ("torchrun --standalone train.py", 1),
        ("cd src && torchrun --nproc-per-node 2 \\\n  --standalone train.py", 1),
        (["python", "-m", "torch.distributed.run", "--nnodes=1", "train.py"], 1),
        ("torchrun --nnodes=16 train.py", None),
        ("torchrun --nnodes 1:4 train.py", None),
        ("python serve.py --standalone", None),
    ],
)
def test_a_torchrun_for_one_machine_keeps_the_job_on_one(command, most):
    assert resources(command).get("max_workers") == most


def test_labels_on_the_command_line_are_pairs_and_each_has_one_value():
    assert parse_labels(["Site = lab", "note=a=b", "site=lab"]) == {"note": "a=b", "site": "lab"}
    for words in (["site"], ["=lab"], ["a b=c"], ["site=a", "Site=b"]):
        with pytest.raises(PacelineError, match="--label"):
            parse_labels(words)
