"""What the rest of a spec needs to know about any kind of trainer."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from paceline.spec.code import FactorySpec
from paceline.spec.data import DataSpec
from paceline.spec.fields import Section, refuse
from paceline.spec.training.optimizers import as_section
from paceline.spec.training.pretrained import PretrainedSpec

Labels = Literal["needed", "optional", "partial", "unused"]
"""Whether a trainer reads a target. Where it is `partial`, any row may lack its class. Where it is `unused`, no column
of a table is set apart as one."""

Faults = dict[tuple[str, ...], str]


class KindSpec(Section):
    """The `trainer` section of one family. A subclass narrows `kind` to a Literal."""

    family: ClassVar[str]
    """Its `Family`, as module:name. Only ranks import it, so the API needs no torch."""
    preloaded: ClassVar[bool] = True
    """Whether an idle worker imports a built-in family, so that its jobs start at once."""
    part_names: ClassVar[tuple[str, ...]] = ()
    """Left empty, they are checked once the trainer is built."""
    only_for: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each method, its options that not all methods have. They are None unless they are given."""
    reads: ClassVar[Literal["rows", "transitions", "instances", "files"]] = "rows"
    """What its datasets are checked for at submit. `files` may be anything."""
    unsupervised: ClassVar[bool] = False
    """Whether the model describes its inputs, and predicts no target."""
    misleading_loss: ClassVar[str] = "the loss of a contest between two sides"
    """What to call the loss, where it does not guide the rate."""

    kind: str

    @model_validator(mode="after")
    def _fits_the_method(self) -> Self:
        if (method := getattr(self, "method", "auto")) != "auto":
            refuse(self.foreign_options(method))
        return self

    @property
    def labels(self) -> Labels:
        return "optional"

    @property
    def network_name(self) -> str | None:
        """The name in its `network` section, if it has one."""
        return getattr(getattr(self, "network", None), "name", None)

    @property
    def pretrained(self) -> PretrainedSpec | None:
        """Its `network` section, if that names a pretrained model."""
        return network if isinstance(network := getattr(self, "network", None), PretrainedSpec) else None

    @property
    def chosen_family(self) -> str:
        """`family`, unless the options call for another."""
        return self.family

    @property
    def loss_guides_rate(self) -> bool:
        """Whether a survey can learn anything from the loss."""
        return True

    @property
    def compile_obstacle(self) -> str | None:
        """Why its networks cannot go through torch.compile."""
        return None

    def metric_names(self, validated: bool = True) -> list[str]:
        """The metrics that a job may report, and so choose its best checkpoint by. With none, any name passes."""
        return []

    def needs_train(self, data: DataSpec) -> bool:
        """Whether `data.train` is required."""
        return not data.dataset

    def inherit(self, earlier: Any) -> Self:
        """For a warm start: a copy with the `earlier` job's options that shape the weights, other than `network`."""
        return self

    def is_validated(self, data: DataSpec) -> bool:
        return bool(data.validation or data.validation_fraction)

    @property
    def follows_data(self) -> bool:
        """Whether the first attempt decides the job's own defaults, such as `epochs`."""
        return False

    def job_defaults(self) -> dict[str, Any]:
        """Those that differ from every other job's. If there are any, one is the optimizer."""
        return {}

    def with_defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        """A job's document, not yet validated, with this kind's own defaults for what it leaves out."""
        if not (defaults := self.job_defaults()):
            return dict(given)
        job = defaults | given | {"optimizer": _over(defaults["optimizer"], given.get("optimizer"))}
        if isinstance(parts := given.get("parts"), dict):
            job["parts"] = {
                name: part | {"optimizer": _over(defaults["optimizer"], part["optimizer"])}
                if isinstance(part, dict) and part.get("optimizer")
                else part
                for name, part in parts.items()
            }
        return job

    def misfits(self, data: DataSpec, batch_size: int, parts: Collection[str]) -> Faults:
        """What in the rest of the job does not suit this trainer, by its path."""
        return {("data", "views"): "applies only to a multiview trainer"} if data.views else {}

    @property
    def reads_text(self) -> bool:
        """Whether its network takes the columns of `data.text`."""
        return False

    def foreign_options(self, method: str) -> Faults:
        wrong: Faults = {}
        for name, value in self:
            methods = [each for each, names in self.only_for.items() if name in names]
            if methods and method not in methods and value is not None:
                wrong[name,] = f"applies only to {' and '.join(methods)}"
        return wrong

    def factories(self) -> list[str]:
        """The paths of its fields that name the user's own code."""
        return [f"trainer.{name}" for name, value in self if isinstance(value, FactorySpec)]


def _over(default: dict[str, Any], given: Any) -> Any:
    """An optimizer section that gives only a rate keeps the kind's betas. Another class of optimizer keeps nothing."""
    given = as_section(given)
    if not isinstance(given, dict) or str(given.get("name", "adam")).strip().lower() not in ("adam", "adamw"):
        return given
    args = given.get("args", {})
    return default | given | {"args": default.get("args", {}) | args if isinstance(args, dict) else args}


def adam(lr: float, *betas: float) -> dict[str, Any]:
    return {"name": "Adam", "lr": lr, "args": {"betas": list(betas)} if betas else {}}
