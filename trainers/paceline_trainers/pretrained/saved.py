"""A language model that a script saved with `save_pretrained`, described as if a job had trained it."""

from pathlib import Path

import transformers

from paceline.formats.checkpoint import CheckpointError, Manifest, StoredFile
from paceline.formats.pretrained import SAVED_TOOL_TEMPLATE, used_files
from paceline.formats.rules import RULES
from paceline.spec import JobSpec, validate
from paceline.spec.training.pretrained import BASE_FIELD
from paceline_trainers.data.description import Description
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained.examples import read_template
from paceline_trainers.pretrained.networks import outline

NAME = "the saved model"
WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
OTHERWISE = "A script can load any model, as an input with `format: huggingface`"


def describe(folder: Path, into: Path) -> tuple[Manifest, JobSpec, Description]:
    """The model is its own base, whose files are linked `into` a new folder.

    As in TRL, only messages go through its chat template, and a prompt that is plain text is completed as it stands.
    """
    names = [each.relative_to(folder).as_posix() for each in (*folder.glob("*"), *folder.glob(SAVED_TOOL_TEMPLATE))]
    paths = {Path(name).name: folder / name for name in used_files(NAME, names)}
    into.mkdir()
    for name, path in paths.items():
        (into / name).symlink_to(path.resolve())
    files = {name: StoredFile.of(path) for name, path in paths.items()}
    base = PretrainedBase(name=NAME, files=files, needed=True, rules=RULES)
    base.place(into)
    try:
        config, _ = read_template(base, None)
        model = outline(base, transformers.AutoModelForCausalLM, config)
    except TrainingError as error:
        raise CheckpointError(f"{str(error).removeprefix(f'{BASE_FIELD}: ').rstrip('.')}. {OTHERWISE}") from None
    # A classifier on GPT-2 would load too, and write with a head that its training never saw.
    if others := [each for each in config.architectures or () if not each.endswith(WRITERS)]:
        raise CheckpointError(f"{NAME} is a {others[0][:200]}, and not a causal language model. {OTHERWISE}")
    base.parameters = model.num_parameters(exclude_embeddings=True)
    trainer = {"kind": "language_model", "network": {"pretrained": "saved"}}
    spec, data = validate(JobSpec, {"trainer": trainer, "data": "unknown"}), Description(base=base)
    described = {"spec": spec.model_dump(mode="json"), "data": data.model_dump(mode="json")}
    return Manifest(**described, epoch=0, step=0, metrics={}, versions={}, files=files), spec, data
