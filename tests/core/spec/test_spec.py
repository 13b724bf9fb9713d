import json
import math

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from paceline.spec import JobSpec, SpecError, parse_json, parse_yaml, validate

BASE = "trainer: {kind: supervised}\ndata: {train: 'builtin:wine'}\n"


def read(text):
    return validate(JobSpec, parse_yaml(text if isinstance(text, bytes) else text.encode()))


def problems(text):
    with pytest.raises(SpecError) as caught:
        read(text)
    return caught.value.problems


def test_a_fault_within_an_optional_network_is_named():
    trainer = "trainer: {kind: multiview, second_network: {name: mlp, hiden: [4]}}"
    assert "hidden" in problems(f"{trainer}\ndata: views")["trainer.second_network.hiden"]


def test_workers_are_refused_where_there_is_no_dataset_to_load():
    assert "needs data.dataset" in problems("trainer: {kind: supervised}\ndata: {train: a, workers: 2}")["data.workers"]


def test_defaults_are_filled_in_and_a_stored_spec_reads_back_the_same():
    spec = read(BASE + "batch_size: 100\nresources: {devices: 3}")
    assert (spec.chunk_size, spec.data.validation_fraction, spec.optimizer.name) == (34, 0.1, "AdamW")
    assert validate(JobSpec, json.loads(spec.model_dump_json())) == spec


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("epoch: 3", "epoch", 'did you mean "epochs"?'),
        ("Epochs: 3", "Epochs", 'did you mean "epochs"?'),
        ("batch-size: 3", "batch-size", 'did you mean "batch_size"?'),
        ("optimizer: {learning_rate: 1}", "optimizer.learning_rate", 'did you mean "lr"?'),
        ("learning_rate: 1", "learning_rate", 'did you mean "optimizer.lr"?'),
        ("gpus: 2", "gpus", 'did you mean "resources.devices"?'),
        ("optimizer: {weight_decay: 1}", "optimizer.weight_decay", 'did you mean "args.weight_decay"?'),
        ("checkpoint: {zzz: 1}", "checkpoint.zzz", "The keys here are: every_seconds"),
        ("optimizer: {name: AdamWW}", "optimizer.name", 'did you mean "AdamW"?'),
        ("optimizer: LBFGS", "optimizer.name", "cannot be used"),
        ("optimizer: {args: {momentum: 0.9}}", "optimizer.args.momentum", "no AdamW argument"),
        ("optimizer: {args: {weight_decy: 0}}", "optimizer.args.weight_decy", 'did you mean "weight_decay"?'),
        ("optimizer: {args: {betas: [0.9, 2]}}", "optimizer.args.betas", "less than 1"),
        ("optimizer: {args: {eps: .nan}}", "optimizer.args.eps", "finite"),
        ("optimizer: {name: SGD, args: {nesterov: true}}", "optimizer.args.nesterov", "momentum"),
        ("optimizer: {lr: .inf}", "optimizer.lr", "finite"),
        ("optimizer: {lr: 1e999}", "optimizer.lr", "finite"),
        ("optimizer: {lr: -1}", "optimizer.lr", "greater than 0"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr", "decimal point"),
        ("epochs: true", "epochs", "must be a number"),
        ("batch_size: 1.5", "batch_size", "must be a whole number"),
        ("seed: 99999999999999999999", "seed", "less than"),
        ("precision: fp16", "precision", "Choose from: auto, fp32, bf16"),
        ("schedule: {kind: linear, flor: 0}", "schedule.flor", 'did you mean "floor"? The keys here are: kind,'),
        ("schedule: {kind: step, gamma: 0.5}", "schedule.gamma", 'did you mean "factor"?'),
        ("schedule: {kind: plateau, cycles: 2}", "schedule.cycles", "patience, threshold, drops, stop"),
        ("schedule: {kind: plateau, metric: val/los}", "schedule.metric", 'did you mean "val/loss"?'),
        ("schedule: {warmup_steps: 1, warmup_epochs: 1}", "schedule.warmup_epochs", "not both"),
        ("schedule: {kind: torch, name: SteepLR}", "schedule.name", 'did you mean "StepLR"? Choose from: ConstantLR'),
        ("schedule: {kind: torch, name: StepLR}", "schedule.args.step_size", "is required by StepLR"),
        ("schedule: {kind: torch, name: LinearLR, args: {x: 1}}", "schedule.args.x", "start_factor, end_factor"),
        ("parts: {model: {schedule: {kind: step, factor: 2}}}", "parts.model.schedule.factor", "less than 1"),
        ("parts: {model: {schedule: steps}}", "parts.model.schedule.kind", 'did you mean "step"?'),
        ("optimizer: {groups: [{match: a, freeze: true}]}", "optimizer.groups.0.freeze", 'did you mean "frozen"?'),
        ("optimizer: {groups: [{match: a, lr: 1, lr_scale: 1}]}", "optimizer.groups.0.lr_scale", "not both"),
        ("optimizer: {name: Rprop, groups: {match: a, weight_decay: 1}}", "optimizer.groups.0.weight_decay", "has no"),
        ("optimizer: {lr: automatic}", "optimizer.lr", "number"),
        ("early_stopping: {metric: accuracy}", "early_stopping.metric", "Choose from: train/loss, val/loss"),
        ("early_stopping: 0", "early_stopping.patience", "greater than or equal to 1"),
        ("survey: {min_lr: 1, max_lr: 0.1}", "survey.max_lr", "above min_lr"),
        ("schedule: {kind: cosin}", "schedule.kind", 'did you mean "cosine"?'),
        ("parts: {modle: {}}", "parts.modle", 'did you mean "model"?'),
        ("parts: {model: {optimizer: {rl: 1}}}", "parts.model.optimizer.rl", "unknown key"),
        ("best: {metric: val/acuracy}", "best.metric", 'did you mean "val/accuracy"?'),
        ('name: "a\\nb"', "name", "one line"),
        ('name: "a\\0b"', "name", "not text"),
        ("seed: 1\nseed: 2", "seed", "given twice"),
        ("optimizer: {lr: 1, lr: 1}", "optimizer.lr", "given twice"),
        ("optimizer:\n\tlr: 1", "", "indent with spaces"),
        ("---\nepochs: 1", "", "holds 2 specs"),
    ],
)
def test_a_wrong_field_is_named_with_the_likely_right_one(text, field, message):
    assert message in problems(BASE + text)[field]


@pytest.mark.parametrize(
    ("trainer", "field", "message"),
    [
        ("{kind: supervized}", "trainer.kind", 'did you mean "supervised"?'),
        ("{type: supervised}", "trainer.kind", '"type"'),
        ("{kind: supervised, network: {name: resnt}}", "trainer.network.name", 'did you mean "resnet"?'),
        ("{kind: supervised, network: {name: mlp, hiden: [1]}}", "trainer.network.hiden", 'did you mean "hidden"?'),
        ("{kind: supervised, network: {name: mlp, hidden: [1, 0]}}", "trainer.network.hidden.1", "greater than"),
        ("{kind: supervised, network: {name: mlp, blocks: 1}}", "trainer.network.blocks", "The keys here are"),
    ],
)
def test_a_path_through_a_union_is_the_one_that_the_user_wrote(trainer, field, message):
    assert message in problems(f"trainer: {trainer}\ndata: a")[field]


def test_data_is_required_unless_own_code_makes_it():
    assert problems("trainer: supervised") == {"data.train": "is required"}
    assert read("trainer: {kind: custom, factory: 'pkg/mine.py:Mine'}").trainer.factory == "pkg.mine:Mine"


def test_every_wrong_field_is_named_at_once():
    assert set(problems("epoch: 1\noptimizer: {lr: 0}")) == {"trainer", "epoch", "optimizer.lr"}


CLEAN = BASE + "name: '2026-12-25'\nepochs: 10\noptimizer: {name: SGD, lr: 0.0001, args: {weight_decay: 0.00001}}\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("0.0001,", "1e-4,").replace("0.00001", "1E-5").replace("'", ""),
        CLEAN.replace("0.00001", "'1e-5'").replace("10", "010"),
        CLEAN.replace("SGD", "sgd").replace("supervised", "Supervised") + "precision: AUTO",
        CLEAN.replace("{kind: supervised}", "supervised").replace("{train: 'builtin:wine'}", "builtin:wine"),
        CLEAN.replace("{name: SGD,", "{<<: {name: SGD, lr: 1},"),
        f"# A title\n\n---\n{CLEAN}resources:\n\n---\n",
        CLEAN.replace("\n", "  \r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    ],
)
def test_a_spec_as_people_type_it_is_the_clean_spec(text):
    assert read(text) == read(CLEAN)
    assert read(text).optimizer.lr == 1e-4


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_yaml, "[" * 500_000, "nest"),
        (parse_yaml, "- " * 400_000, "nests"),
        (parse_json, "[" * 500_000, "nests"),
        (parse_json, "[" * 40 + "]" * 40, "nests"),
        (parse_yaml, "a: &a [*a]", "nests"),
        (parse_yaml, LAUGHS, "more than 20,000 values"),
        (parse_yaml, f"a: &a {'x' * 100_000}\nb: [{'*a,' * 1000}]", "expand"),
        (parse_yaml, f"[{'1,' * 400_000}]", "more than 20,000 values"),
        (parse_json, " " * 2**20 + "{}", "larger than 1 MiB"),
        (parse_json, '{"a": {"b": 1, "b": 2}}', "a.b: is given twice"),
        (parse_json, '{"a": "\\ud800"}', "not text"),
        (parse_json, "1" * 5000, "not valid JSON"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_a_document_without_bounds_is_refused(parse, text, message):
    with pytest.raises(SpecError, match=message):
        parse(text.encode())


def test_a_yaml_tag_runs_nothing(tmp_path):
    assert parse_yaml(f"!!python/object/apply:os.mkdir ['{tmp_path}/made']".encode()) == [f"{tmp_path}/made"]
    assert not list(tmp_path.iterdir())


WORDS = st.sampled_from(
    [*JobSpec.model_fields, "kind", "supervised", "name", "lr", "args", "network", "train", "model"]
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@given(st.dictionaries(WORDS, DOCUMENTS, max_size=3))
def test_any_document_gives_a_spec_of_finite_numbers_or_a_spec_error(changes):
    try:
        spec = validate(JobSpec, parse_json(json.dumps(yaml.safe_load(BASE) | changes).encode()))
    except SpecError as error:
        assert error.problems  # noqa: PT017
    else:
        json.dumps(spec.model_dump(), allow_nan=False)


@given(st.binary(max_size=30), st.integers(0, len(CLEAN)))
def test_any_bytes_in_a_spec_give_a_spec_or_a_spec_error(noise, position):
    try:
        assert math.isfinite(read(CLEAN[:position].encode() + noise + CLEAN[position:].encode()).epochs)
    except SpecError as error:
        assert error.problems  # noqa: PT017
