import re
from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Depends, Path
from pydantic import AfterValidator, BeforeValidator, Field

from paceline.names import LATEST
from paceline.spec import validate
from paceline.spec.fields import Name, Section
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, Paged, TheServices
from paceline_api.forms import DatasetChanges
from paceline_api.openapi import document_body
from paceline_api.views import Listing, Values, View
from paceline_control.store.queue.labels import folded
from paceline_control.store.registry.named_models import NamedModels, SeenVersion

router = APIRouter(prefix="/models", tags=["models"])

WhichVersion = Annotated[str, Path(description="A version's number, an alias, or `latest`.", examples=["production"])]


async def _models(services: TheServices) -> NamedModels:
    return NamedModels(services.database)


TheModels = Annotated[NamedModels, Depends(_models)]


def _word(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", text):
        raise ValueError("must begin with a letter or a digit, and hold only up to 64 of those and . _ -")
    return text


def _alias(text: str) -> str:
    if folded(text).isdecimal() or folded(text) == LATEST:
        raise ValueError(f"cannot be a number or {LATEST}, which name versions already")
    return text


class _ModelName(Section):
    name: Annotated[str, AfterValidator(_word)]


class _AliasName(Section):
    alias: Annotated[str, AfterValidator(_word), AfterValidator(_alias)]


class NewVersion(Section):
    job: Name = Field(description="The id of a job, or of a sweep for its winner.")
    checkpoint: Name = Field("best", description="`best`, `latest` or a checkpoint's id.")
    note: Name | None = None


class AliasTarget(Section):
    version: Annotated[int | Name, BeforeValidator(str)] = Field(description="Its number, another alias, or `latest`.")


class ModelView(View):
    name: str
    owner: str
    project: str | None
    aliases: dict[str, int] = Field(description="The version that each stands for.")
    last_version: int = Field(description="The highest number that has been given.")
    created_at: datetime
    updated_at: datetime


class VersionView(View):
    model: str
    version: int
    aliases: list[str]
    user: str = Field(description="Who added it.")
    created_at: datetime
    note: str | None
    job: str | None = Field(None, description="This and what follows are null if the job is not shared with you.")
    job_name: str | None = None
    checkpoint: str | None = None
    step: int | None = None
    size: int | None = None
    metrics: Values | None = None
    spec: dict[str, Any] | None = Field(None, description="Submit it to make the model again. Lists leave it out.")

    @classmethod
    def of(cls, row: Any) -> Self:
        model, version, job_name = SeenVersion(*row)
        shown = ("version", "user", "created_at", "note", *(("step", "size", "metrics", "spec") if job_name else ()))
        source = {"job": version.job_id, "job_name": job_name, "checkpoint": version.checkpoint_id} if job_name else {}
        names = {"model": model.name, "aliases": model.aliases_of(version.version)}
        return cls.model_validate({name: getattr(version, name) for name in shown} | source | names)


class AliasMoveView(View):
    alias: str
    version: int | None = Field(description="Null if the alias was removed.")
    previous: int | None
    user: str
    time: datetime


@router.get("")
def list_models(models: TheModels, caller: TheCaller, window: Paged, project: str | None = None) -> Listing[ModelView]:
    """Named models, newest first."""
    return ModelView.listing(models.page(caller.name, window, project=project))


@router.get("/{model}")
def get_model(model: str, models: TheModels, caller: TheCaller) -> ModelView:
    """One model, with its aliases."""
    return ModelView.of(models.get(caller.name, model))


@router.patch("/{model}", openapi_extra=document_body(DatasetChanges, {"Share": {"project": "churn"}}, required=True))
def change_model(model: str, document: Document, models: TheModels, caller: TheCaller) -> ModelView:
    """Put a model into a project, or make it private. Its jobs and datasets stay where they are."""
    return ModelView.of(models.move(caller.name, model, validate(DatasetChanges, document).project))


@router.delete("/{model}", status_code=204)
def delete_model(model: str, models: TheModels, caller: TheCaller) -> None:
    """Remove a model that has no alias, with its versions and its history. Their jobs stay."""
    models.delete(caller.name, model)


@router.post(
    "/{model}/versions",
    status_code=201,
    openapi_extra=document_body(NewVersion, {"A job's best": {"job": "job-0123456789ab"}}, required=True),
)
def add_version(model: str, document: Document, models: TheModels, caller: TheCaller) -> VersionView:
    """Make a checkpoint the model's next version. Nothing that it was made from can then be deleted.

    The first version makes the model, in its job's project.
    """
    name, new = validate(_ModelName, {"name": model}).name, validate(NewVersion, document)
    return VersionView.of(models.add(caller.name, name, new.job, new.checkpoint, new.note))


@router.get("/{model}/versions")
def list_versions(model: str, models: TheModels, caller: TheCaller, window: Paged) -> Listing[VersionView]:
    """A model's versions, newest first."""
    listing = VersionView.listing(models.versions(caller.name, model, window))
    for each in listing.items:
        each.spec = None
    return listing


@router.get("/{model}/versions/{version}")
def get_version(model: str, version: WhichVersion, models: TheModels, caller: TheCaller) -> VersionView:
    """One version, with its job, its checkpoint and the spec that makes it again."""
    return VersionView.of(models.version(caller.name, model, version))


@router.delete("/{model}/versions/{version}", status_code=204)
def delete_version(model: str, version: WhichVersion, models: TheModels, caller: TheCaller) -> None:
    """Remove a version that has no alias. Its job stays, and its number is not given again."""
    models.delete_version(caller.name, model, version)


@router.put(
    "/{model}/aliases/{alias}", openapi_extra=document_body(AliasTarget, {"A version": {"version": 3}}, required=True)
)
def set_alias(model: str, alias: str, document: Document, models: TheModels, caller: TheCaller) -> VersionView:
    """Make an alias stand for a version. Jobs that have been submitted keep the version that they got."""
    alias, version = validate(_AliasName, {"alias": alias}).alias, validate(AliasTarget, document).version
    return VersionView.of(models.set_alias(caller.name, model, alias, str(version)))


@router.delete("/{model}/aliases/{alias}", status_code=204)
def remove_alias(model: str, alias: str, models: TheModels, caller: TheCaller) -> None:
    """Remove an alias. Its history stays."""
    models.remove_alias(caller.name, model, alias)


@router.get("/{model}/history")
def list_alias_moves(
    model: str, models: TheModels, caller: TheCaller, window: Paged, alias: str | None = None
) -> Listing[AliasMoveView]:
    """Each move of the model's aliases, newest first."""
    return AliasMoveView.listing(models.history(caller.name, model, window, alias))
