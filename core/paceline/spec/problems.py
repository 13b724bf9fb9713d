"""Turns pydantic's errors into messages that name each wrong field, and the likely right one."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from paceline.errors import PacelineError, nearest, unknown
from paceline.spec.families.kind import KindSpec
from paceline.spec.trainers import kinds
from paceline.spec.training.optimizers import OPTIMIZERS, OptimizerSpec

MAX_PROBLEMS = 50

# What other tools call our fields, where the spelling alone would not lead there.
SYNONYMS = {
    "learning_rate": "lr",
    "num_epochs": "epochs",
    "max_epochs": "epochs",
    "batch": "batch_size",
    "micro_batch_size": "chunk_size",
    "gpus": "devices",
    "num_gpus": "devices",
    "model": "network",
    "dataset": "train",
    "val": "validation",
    "label": "target",
    "type": "kind",
    "scheduler": "schedule",
    "warmup": "warmup_steps",
    "random_seed": "seed",
    "grad_clip": "clip_norm",
    "max_grad_norm": "clip_norm",
    "colour": "color",
    "exclude": "ignore",
    "drop": "ignore",
    "gamma": "factor",
    "step_size": "every_epochs",
    "milestones": "at_epochs",
    "monitor": "metric",
    "ema": "ema_decay",
    "freeze": "frozen",
    "param_groups": "groups",
    "init_from": "warm_start",
    "latent_dim": "latent",
    "z_dim": "latent",
    "n_critic": "critic_steps",
    "timeout": "time_limit_seconds",
    "cmd": "command",
    "entrypoint": "command",
    "working_dir": "code",
    "workdir": "code",
    "pip": "packages",
    "requirements": "packages",
    "env_vars": "env",
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "target_modules": "modules",
    "max_length": "max_tokens",
    "max_seq_length": "max_tokens",
    "base_model": "pretrained",
    "model_name_or_path": "pretrained",
}

Model = TypeVar("Model", bound=BaseModel)


class SpecError(PacelineError):
    """A wrong spec. `problems` maps dotted paths to messages; the empty path is the document itself."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = dict(problems)
        super().__init__("\n".join(f"{path}: {text}" if path else text for path, text in problems.items()))


def validate(model: type[Model], document: object) -> Model:
    """Build `model` from parsed JSON or YAML, or raise SpecError."""
    try:
        return model.model_validate(document)
    except ValidationError as error:
        raise SpecError(dict(_explain(model, details) for details in error.errors()[:MAX_PROBLEMS])) from None


def _explain(root: type[BaseModel], error: ErrorDetails) -> tuple[str, str]:
    path, section = _follow(root, error["loc"])
    context = error.get("ctx", {})
    match error["type"]:
        case "extra_forbidden":
            message = _unknown_key(root, section, path)
        case "union_tag_invalid":
            path.append(context["discriminator"].strip("'"))
            message = unknown(f"{path[-2]} {path[-1]}", context["tag"], _words(context["expected_tags"]))
        case "union_tag_not_found":
            path.append(context["discriminator"].strip("'"))
            likely = [key for key in error["input"] if _likely(key, [path[-1]])]
            message = f'is required; is that what "{likely[0]}" means?' if likely else "is required"
        case "literal_error":
            message = unknown(path[-1], str(error["input"]), _words(context["expected"]))
        case "missing":
            message = "is required"
        case "model_type" | "model_attributes_type" | "dict_type":
            message = f"{'' if path else 'the spec '}must be a mapping of keys to values"
        case "string_pattern_mismatch":
            message = "must be one line, with no control characters"
        case "int_parsing" if "," in str(error["input"]):
            message = "must be a whole number, written with no commas"
        case "float_parsing" if "," in str(error["input"]):
            message = "must be a number, written with a decimal point and no commas"
        case "float_parsing":
            message = "must be a number"
        case "int_parsing" | "int_from_float":
            message = "must be a whole number"
        case "string_too_short" if context["min_length"] == 1:
            message = "must not be blank"
        case "string_too_long":
            message = f"must have at most {context['max_length']:,} characters"
        case _:
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return ".".join(path), message


def _words(quoted: str) -> list[str]:
    return quoted.split("'")[1::2]


def _sections(annotation: Any) -> list[type[BaseModel]]:
    if annotation is KindSpec:
        return list(kinds().values())
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in get_args(annotation) for section in _sections(argument)]


def _follow(root: type[BaseModel], location: tuple[int | str, ...]) -> tuple[list[str], type[BaseModel]]:
    """The path as the user wrote it, without pydantic's union tags, and the section that it ends in."""
    path: list[str] = []
    section = root
    steps = [step for step in location if step != "[key]"]
    while steps:
        path.append(str(steps.pop(0)))
        field = section.model_fields.get(path[-1])
        if field is None or not (inner := _sections(field.annotation)):
            continue
        section = inner[0]
        if len(inner) > 1 and steps:
            key = "kind" if "kind" in section.model_fields else "name"
            by_tag = {get_args(each.model_fields[key].annotation)[0]: each for each in inner}
            section = by_tag[steps.pop(0)] if steps[0] in by_tag else section
    return path, section


def _paths(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    if section is OptimizerSpec:
        yield from (f"{prefix}args.{name}" for each in OPTIMIZERS.values() for name in each.arguments)
    for name, field in section.model_fields.items():
        yield prefix + name
        if get_origin(field.annotation) is not dict:
            for inner in _sections(field.annotation):
                yield from _paths(inner, f"{prefix}{name}.")


def _likely(key: str, known: list[str]) -> str | None:
    word = key.lower().replace("-", "_").replace(" ", "_")
    return SYNONYMS[word] if SYNONYMS.get(word) in known else nearest(word, known)


def _unknown_key(root: type[BaseModel], section: type[BaseModel], wrong: list[str]) -> str:
    # Later entries win, so a field of this section beats one of the same name elsewhere.
    candidates = [*_paths(root)][::-1] + [*_paths(section)][::-1] + list(section.model_fields)
    places = {path.rpartition(".")[2]: path for path in candidates if path != ".".join(wrong)}
    likely = _likely(wrong[-1].rpartition(".")[2], list(places))
    hint = f'; did you mean "{places[likely]}"?' if likely else "."
    if not likely and len(wrong) == 1 and "trainer" in section.model_fields and _likely(wrong[0], ["command"]):
        hint = '; did you mean "command"?'
    return f"unknown key{hint} The keys here are: {', '.join(section.model_fields)}"
