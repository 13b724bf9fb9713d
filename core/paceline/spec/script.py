"""The schema of a job that runs a command."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from paceline.spec.environment import OR_EMPTY, VariableName, Word, is_empty
from paceline.spec.fields import ANY_CASE, Name, NonNegative, Section, optional, refuse
from paceline.spec.image import IMAGE, ImageName, Reference, as_official
from paceline.spec.parents import BEST, InnerPath, Parent, ParentSection, Use, name_or
from paceline.spec.training.watches import BestSpec, Mode
from paceline.spec.workload import GitSpec, JobChanges, ResumePoint, WorkloadSpec

MAX_RANGE_CHARACTERS = 1_000_000
"""In all of a spec's expressions. Python compiles a range such as [a-z] by visiting each character in it."""
_WIDE_RANGE = re.compile(r"-(?:\\[uUN]|\\?[^\0-\xff])")
_TORCHRUN = re.compile(r"\b(torchrun|torch\.distributed\.(run|launch))\b")
_ONE_MACHINE = re.compile(r"\s--(standalone|nnodes[= ]1)(?![\w:-])")

_WORDS = TypeAdapter[list[str]](list[Word], config=Section.model_config)


def _line_or_words(value: Any, _: ValidatorFunctionWrapHandler) -> str | list[str]:
    is_line = not isinstance(value, list | tuple)
    if is_line and not isinstance(value, str):
        value = ""
    words = _WORDS.validate_python([value] if is_line else value)
    if not words or not words[0].strip():
        raise ValueError("must be a shell line or a list of words, such as python train.py")
    return words[0] if is_line else words


def _has_a_value(expression: str) -> str:
    try:
        pattern = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    if not value_group(pattern):
        raise ValueError(r"needs a group in parentheses around the number, as in 'valid loss +(\S+)'")
    return expression


def _quick_to_compile(expressions: Any) -> Any:
    texts = [each for each in expressions.values() if isinstance(each, str)] if isinstance(expressions, dict) else []
    widths = (256 * text.count("-") + 65_536 * len(_WIDE_RANGE.findall(text)) for text in texts)
    if sum(widths) > MAX_RANGE_CHARACTERS:
        raise ValueError(r"have too many wide ranges of characters, which are slow to compile; use \w or \S for them")
    return expressions


def value_group(pattern: re.Pattern[str]) -> int | None:
    """The first group that is not called `step` or `epoch`."""
    taken = {pattern.groupindex.get(name) for name in ("step", "epoch")}
    return next((number for number in range(1, pattern.groups + 1) if number not in taken), None)


def is_as_good(value: float | None, best: float | None, mode: Mode) -> bool:
    """Of two checkpoints with one score, the later has all that the earlier has."""
    return value is not None and (best is None or (value >= best if mode == "max" else value <= best))


def input_variable(name: str) -> str:
    return f"PACELINE_INPUT_{name.upper().replace('-', '_')}"


def _input_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
        raise ValueError("must have only letters, digits, _ and -, as it becomes part of a variable's name")
    return name


class InputSpec(ParentSection):
    shorthand = "dataset"

    dataset: Name | None = optional("An uploaded or registered dataset.")
    job: Name | None = optional("The id of a job, whose checkpoint it is.")
    checkpoint: Name | None = optional("`best`, which is the default, `latest` or a checkpoint's id.")
    path: InnerPath = optional("One file or folder of that checkpoint.")
    format: Annotated[Literal["huggingface"] | None, ANY_CASE] = optional("Export it first, for `from_pretrained`.")
    at: InnerPath = Field(
        None, exclude_if=is_empty, description="A path in the working folder at which it also appears."
    )
    copied: bool = Field(
        True, alias="copy", description="With false, the variable has the address of data that is registered in S3."
    )

    model_config = ConfigDict(serialize_by_alias=True)

    @model_validator(mode="after")
    def _has_files_to_show(self) -> Self:
        if self.at and not self.copied:
            refuse({("at",): "give this or `copy: false`, not both, as an address in S3 is no folder"})
        return self

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.job and self.dataset:
            refuse({("job",): "give this or dataset, not both"})
        if self.job and not self.copied:
            refuse({("copy",): "can be false only for a dataset"})
        if not self.job:
            refuse({(name,): "needs `job`" for name in ("checkpoint", "path", "format") if getattr(self, name)})
            refuse({} if self.dataset else {("dataset",): "is required, unless `job` is given"})
        self.checkpoint = self.job and (self.checkpoint or BEST)
        return self

    @property
    def parent(self) -> Parent | None:
        use: Use = "model" if self.format else "files"
        return Parent(self.job, self.checkpoint or BEST, use, self.path) if self.job else None

    def __str__(self) -> str:
        return str(self.parent or self.dataset)


def _overlap(path: str, other: str) -> bool:
    return f"{path}/".startswith(f"{other}/") or other.startswith(f"{path}/")


Input = Annotated[str | InputSpec, name_or(InputSpec)]
Command = Annotated[str | list[str], WrapValidator(_line_or_words)]
Expression = Annotated[Word, Field(max_length=1000), AfterValidator(_has_a_value)]


class _Command(Section):
    # A base of its own, so that these fields come first wherever a spec is shown.
    name: Name | None = None
    command: Command = Field(description="A line for bash, or a list of words. It runs once on each of the workers.")
    resume_command: Command | None = Field(
        None, exclude_if=is_empty, description="Runs in place of `command` in an attempt that has a checkpoint."
    )
    image: ImageName | None = Field(
        None, exclude_if=is_empty, description="The container image to run in: a registry's reference, or a dataset."
    )
    image_secret: VariableName | None = Field(
        None, exclude_if=is_empty, description="Your secret that has the registry's USER:PASSWORD."
    )
    code: Name | None = Field(None, description="The working folder.")
    git: GitSpec | None = Field(None, exclude_if=is_empty, description="Where the code came from.")
    inputs: Annotated[dict[Annotated[str, AfterValidator(_input_name)], Input], OR_EMPTY] = Field(
        {},
        max_length=100,
        description="Datasets or jobs. Each becomes a folder, named by PACELINE_INPUT_NAME.",
    )
    output: InnerPath = Field(None, description="A path in the working folder to use as the output folder.")
    metrics: Annotated[dict[Name, Expression], BeforeValidator(_quick_to_compile), OR_EMPTY] = Field(
        {}, max_length=50, description="For each metric, a regular expression that finds it in the output."
    )
    best: BestSpec | None = Field(
        None, exclude_if=is_empty, description="The metric that picks the best checkpoint. By default, val/loss."
    )
    grace_seconds: Annotated[NonNegative, Field(le=3600)] = Field(
        60.0, description="From the request to stop until SIGKILL."
    )


class ScriptSpec(WorkloadSpec, _Command):
    """A job that runs a command."""

    runner = "paceline_worker.workloads.scripts.workload:Script"
    unpacks_uploads = True

    @model_validator(mode="after")
    def _standalone_is_one_machine(self) -> Self:
        for command in filter(None, (self.command, self.resume_command)):
            line = command if isinstance(command, str) else " ".join(command)
            if (launcher := _TORCHRUN.search(line)) and _ONE_MACHINE.search(line, launcher.end()):
                if (self.resources.max_workers or 1) > 1:
                    refuse({("resources", "max_workers"): "must be 1, as the command keeps torchrun to one machine"})
                self.resources = self.resources.replace(max_workers=1)
        return self

    @model_validator(mode="after")
    def _fits_a_script(self) -> Self:
        wrong = self.environment_faults(has_own_code=True, has_code=bool(self.code))
        for name in ("every_epochs", "every_steps"):
            if getattr(self.checkpoint, name):
                wrong["checkpoint", name] = "does not apply to a script; call job.save(), or set every_seconds"
        if self.resources.min_devices:
            wrong["resources", "min_devices"] = "does not apply to a script, whose result would change with its devices"
        for role, dataset in self.uploads().items():
            if dataset.lower().startswith("builtin:"):
                wrong[*role.split(".")] = "must be an uploaded dataset or a path; the built-in ones have no files"
        if self.best and not self.best.mode:
            wrong["best", "mode"] = f'is required, as "{self.best.metric}" does not say whether min or max is better'
        if self.image and self.packages:
            wrong["packages",] = "does not go with `image`; install them in the image, or at the start of the command"
        if self.image_secret and not (self.image and (Reference.parse(self.image) or as_official(self.image))):
            wrong["image_secret",] = "applies only to an `image` from a registry"
        names: dict[str, str] = {}
        for name in self.inputs:
            if (other := names.setdefault(input_variable(name), name)) != name:
                wrong["inputs", name] = f'would have the same variable as "{other}"'
        taken = {self.output: "output"} if self.output else {}
        for name, path in self.places.items():
            if clashes := [field for other, field in taken.items() if _overlap(path, other)]:
                wrong["inputs", name, "at"] = f"overlaps {clashes[0]}; neither may lie within the other"
            taken[path] = f"inputs.{name}.at"
        refuse(wrong)
        return self

    @property
    def places(self) -> dict[str, str]:
        """By their names, the paths in the working folder at which inputs appear."""
        return {name: each.at for name, each in self.inputs.items() if isinstance(each, InputSpec) and each.at}

    def may_copy(self, role: str) -> bool:
        return not isinstance(each := self._input(role), InputSpec) or each.copied

    def _input(self, role: str) -> str | InputSpec | None:
        return self.inputs.get(role.partition(".")[2])

    def field_of(self, role: str) -> str:
        return f"{role}.dataset" if isinstance(each := self._input(role), InputSpec) and each.dataset else role

    def parents(self) -> dict[str, Parent]:
        sections = {name: each for name, each in self.inputs.items() if isinstance(each, InputSpec)}
        return super().parents() | {f"inputs.{name}": each.parent for name, each in sections.items() if each.parent}

    def set_upload(self, role: str, dataset: str) -> None:
        if isinstance(each := self._input(role), InputSpec):
            each.dataset = dataset
        else:
            super().set_upload(role, dataset)

    @property
    def kind(self) -> str:
        return "script"

    @property
    def default_name(self) -> str:
        line = self.command if isinstance(self.command, str) else shlex.join(self.command)
        return next(iter(re.findall(r"[\w.-]{1,100}\.(?:py|sh)\b", line)), self.kind)

    @property
    def watched(self) -> tuple[str, Mode]:
        """The metric that ranks its checkpoints, and its direction."""
        return (self.best.metric, self.best.mode or "min") if self.best else ("val/loss", "min")

    @property
    def stop_seconds(self) -> float:
        return self.grace_seconds

    def uploads(self) -> dict[str, str]:
        inputs = {f"inputs.{name}": str(each) for name, each in self.inputs.items()}
        image = {IMAGE: self.image} if self.image and not Reference.parse(self.image) else {}
        return inputs | image | ({"code": self.code} if self.code else {})

    def needed_secrets(self) -> set[str]:
        return {*self.secrets, *filter(None, [self.image_secret])}

    def factories(self) -> list[str]:
        return ["command"]

    def resumed(self, changes: JobChanges, latest: ResumePoint | None, succeeded: bool) -> tuple[Self, list[str]]:
        after, notes = super().resumed(changes.replace(git=None), latest, succeeded and not changes.code)
        return after.replace(git=changes.git) if changes.code else after, notes
