"""Named models. A version stands for one checkpoint for good, and an alias for one version at a time."""

import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, ForbiddenError, LimitError, NotFoundError, unknown
from paceline.formats.lineage import Lineage
from paceline.names import LATEST, is_model_reference, is_sweep_id, split_model_reference
from paceline.spec import SpecError, WorkloadSpec
from paceline.spec.image import IMAGE, Reference
from paceline.spec.overrides import overridden
from paceline.spec.training.pretrained import BASE_FIELD
from paceline_control.store.accounts.projects import check_member, seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import checkpoints
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import AliasMove, Checkpoint, Job, Json, ModelVersion, NamedModel, Sweep, VersionHold
from paceline_control.store.pages import Page, Window, equal_to, read_page
from paceline_control.store.queue.labels import folded
from paceline_control.store.queue.lifecycle import find_job
from paceline_control.store.registry import lineage

MAX_ALIASES = 100


class SeenVersion(NamedTuple):
    model: NamedModel
    version: ModelVersion
    job_name: str | None
    """None if the job is not shared with the caller."""


class NamedModels:
    """A project's members add versions and move aliases. Only a model's owner shares or deletes it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def page(self, caller: str, window: Window, **equal: str | None) -> Page[NamedModel]:
        with self._database.read() as session:
            conditions = [seen_by(session, caller, NamedModel), *equal_to(NamedModel, equal)]
            return read_page(session, NamedModel.number, conditions, window, newest_first=True)

    def get(self, caller: str, name: str) -> NamedModel:
        with self._database.read() as session:
            return _find(session, name, caller)

    def move(self, caller: str, name: str, project: str | None) -> NamedModel:
        with self._database.write() as session:
            _check_owner(caller, model := _find(session, name, caller, lock=True))
            check_member(session, caller, project)
            model.project = project
            return model

    def delete(self, caller: str, name: str) -> None:
        with self._database.write() as session:
            _check_owner(caller, model := _find(session, name, caller, lock=True))
            _check_no_alias(model, model.aliases)
            session.delete(model)

    def versions(self, caller: str, name: str, window: Window) -> Page[SeenVersion]:
        with self._database.read() as session:
            model = _find(session, name, caller)
            its = [ModelVersion.model == model.number]
            page = read_page(session, ModelVersion.version, its, window, newest_first=True)
            return Page(_seen(session, caller, model, page.items), page.next)

    def version(self, caller: str, name: str, which: str) -> SeenVersion:
        with self._database.read() as session:
            model = _find(session, name, caller)
            return _seen(session, caller, model, [_version(session, model, which)])[0]

    def add(self, caller: str, name: str, job_id: str, which: str, note: str | None) -> SeenVersion:
        """A checkpoint that is a version already stays that version. The first version makes the model."""
        with self._database.write() as session:
            one_at_a_time(session, f"model {folded(name)}")
            field = "job"
            try:
                job = find_job(session, _job_or_winner(session, job_id, caller), caller=caller, lock=True)
                field = "checkpoint"
                checkpoint, _ = checkpoints.find(session, job.id, which)
            except NotFoundError as error:
                raise SpecError({field: str(error)}) from None
            model = _model_for(session, name, job, caller)
            same = ModelVersion.model == model.number, ModelVersion.checkpoint_id == checkpoint.id
            if not (version := session.scalar(select(ModelVersion).where(*same))):
                model.last_version += 1
                version = ModelVersion(model=model.number, version=model.last_version, user=caller, note=note)
                version.job_id, version.checkpoint_id, version.spec = job.id, checkpoint.id, _to_repeat(job, checkpoint)
                version.step, version.metrics, version.size = checkpoint.step, checkpoint.metrics, checkpoint.size
                version.created_at = model.updated_at = now(session)
                session.add(version)
                session.flush()
                subjects = lineage.ancestry(session, job, checkpoint)
                session.execute(
                    insert(VersionHold), [{"version": version.number, "subject": each} for each in subjects]
                )
            return SeenVersion(model, version, job.name)

    def delete_version(self, caller: str, name: str, which: str) -> None:
        """Its number is never given again. A checkpoint that only it kept goes at its job's next, or with its job."""
        with self._database.write() as session:
            version = _version(session, model := _find(session, name, caller, lock=True), which)
            if caller != version.user:
                _check_owner(caller, model)
            _check_no_alias(model, model.aliases_of(version.version))
            session.delete(version)
            model.updated_at = now(session)

    def set_alias(self, caller: str, name: str, alias: str, which: str) -> SeenVersion:
        with self._database.write() as session:
            model = _find(session, name, caller, lock=True)
            try:
                version = _version(session, model, which)
            except NotFoundError as error:
                raise SpecError({"version": str(error)}) from None
            if len(model.aliases.keys() | {folded(alias)}) > MAX_ALIASES:
                raise LimitError(f"a model may have {MAX_ALIASES} aliases; remove one")
            _move_alias(session, model, folded(alias), version.version, caller)
            return _seen(session, caller, model, [version])[0]

    def remove_alias(self, caller: str, name: str, alias: str) -> None:
        with self._database.write() as session:
            if folded(alias) not in (model := _find(session, name, caller, lock=True)).aliases:
                raise NotFoundError(f'the model "{model.name}" has {unknown("alias", alias, model.aliases)}')
            _move_alias(session, model, folded(alias), None, caller)

    def history(self, caller: str, name: str, window: Window, alias: str | None) -> Page[AliasMove]:
        with self._database.read() as session:
            its = [AliasMove.model == _find(session, name, caller).number]
            its += equal_to(AliasMove, {"alias": alias and folded(alias)})
            return read_page(session, AliasMove.number, its, window, newest_first=True)


def resolve(session: Session, reference: str, caller: str) -> ModelVersion:
    """What `model:NAME@ALIAS` stands for now."""
    name, which = split_model_reference(reference)
    model = _find(session, name, caller)
    (found,) = _seen(session, caller, model, [_version(session, model, which)])
    if found.job_name is None:
        raise NotFoundError(f'the job of version {found.version.version} of "{model.name}" is not shared with you')
    return found.version


def pins(session: Session, asked: WorkloadSpec, stored: WorkloadSpec) -> Iterator[str]:
    """A sentence for each field that named a model, on the version that it got."""
    for field, parent in asked.parents().items():
        if is_model_reference(parent.job) and parent.use != "after":
            named = NamedModel.folded_name == folded(split_model_reference(parent.job)[0])
            pinned = ModelVersion.checkpoint_id == stored.parents()[field].checkpoint
            version = session.scalar(select(ModelVersion.version).join(NamedModel).where(named, pinned))
            yield f"{field}: {parent.job} is version {version}, which this job keeps."


def _find(session: Session, name: str, caller: str, lock: bool = False) -> NamedModel:
    seen = seen_by(session, caller, NamedModel)
    query = select(NamedModel).where(NamedModel.folded_name == folded(name), seen)
    if not (model := session.scalar(query.with_for_update() if lock else query)):
        names = session.scalars(select(NamedModel.name).where(seen).order_by(NamedModel.number.desc()).limit(1000))
        raise NotFoundError(unknown("model", name, names))
    return model


def _version(session: Session, model: NamedModel, which: str) -> ModelVersion:
    """By its number, by an alias, or `latest`."""
    query = select(ModelVersion).where(ModelVersion.model == model.number).order_by(ModelVersion.version.desc())
    if (word := folded(which)).isascii() and word.isdecimal() and len(word) < 18:
        query = query.where(ModelVersion.version == int(word))
    elif word in model.aliases:
        query = query.where(ModelVersion.version == model.aliases[word])
    elif word != LATEST:
        raise NotFoundError(f'the model "{model.name}" has {unknown("alias", which, [*model.aliases, LATEST])}')
    if not (version := session.scalar(query.limit(1))):
        raise NotFoundError(f'the model "{model.name}" has no version' + f" {word}" * (word != LATEST))
    return version


def _seen(session: Session, caller: str, model: NamedModel, versions: Collection[ModelVersion]) -> list[SeenVersion]:
    theirs = Job.id.in_({each.job_id for each in versions}), seen_by(session, caller, Job)
    names = dict(session.execute(select(Job.id, Job.name).where(*theirs)).all())
    return [SeenVersion(model, each, names.get(each.job_id)) for each in versions]


def _job_or_winner(session: Session, job_id: str, caller: str) -> str:
    if not is_sweep_id(job_id):
        return job_id
    if not (sweep := session.scalar(select(Sweep).where(Sweep.id == job_id, seen_by(session, caller, Sweep)))):
        raise NotFoundError(f'no sweep "{job_id}"')
    if not sweep.best_job:
        raise NotFoundError(f"no trial of {job_id} has a value yet")
    return sweep.best_job


def _model_for(session: Session, name: str, job: Job, caller: str) -> NamedModel:
    """A new one is in the project of its first job. Whoever sees a model is to see the job that is added to it."""
    if not session.scalar(select(NamedModel.number).where(NamedModel.folded_name == folded(name))):
        try:
            check_member(session, caller, project := job.project)
        except SpecError:  # its owner has left the project
            project = None
        # The administrator may name anyone's job, whose owner is not to lose sight of what keeps it.
        owner = job.owner if caller == ADMIN and not project else caller
        model = NamedModel(name=name, folded_name=folded(name), owner=owner, project=project)
        model.created_at = model.updated_at = now(session)
        session.add(model)
        session.flush()
        return model
    try:
        model = _find(session, name, caller, lock=True)
    except NotFoundError:
        raise ConflictError(f'another user has a model "{name}"; choose another name') from None
    if model.project and job.project != model.project:
        command = f"paceline edit {job.sweep or job.id} --project {shlex.quote(model.project)} --with-inputs"
        raise ConflictError(f'the model is in the project "{model.project}", and the job is not; run `{command}`')
    if not model.project and job.owner != model.owner:
        raise ConflictError(f"the model is private to {model.owner}, and so cannot have a job of {job.owner}")
    return model


def _to_repeat(job: Job, checkpoint: Checkpoint) -> Json:
    """The spec as it was given, with what its names came to mean: a hub's commit, a digest, the packages' versions."""
    pins: Json = {BASE_FIELD: job.decided[BASE_FIELD]["value"]} if BASE_FIELD in job.decided else {}
    for each in Lineage(**checkpoint.lineage).parents if checkpoint.lineage else ():
        if each.kind == "code" and not each.replaced:  # the job may have gone on with other code
            pins[each.field] = each.id
    if job.image_digest and Reference.parse(job.spec[IMAGE]):
        pins[IMAGE] = f"{job.spec[IMAGE].partition('@')[0]}@{job.image_digest}"
    if job.pins and not job.pins["from_code"]:
        pins["packages"] = list(dict.fromkeys([*job.spec["packages"], *job.packages]))
    spec = {"name": job.name} | overridden(job.given or job.spec, pins) | job.labels
    return {key: value for key, value in spec.items() if key not in ("after", "notify")}


def _move_alias(session: Session, model: NamedModel, alias: str, version: int | None, caller: str) -> None:
    if (previous := model.aliases.get(alias)) != version:
        model.aliases = {name: to for name, to in sorted((model.aliases | {alias: version}).items()) if to}
        model.updated_at = time = now(session)
        session.add(
            AliasMove(model=model.number, alias=alias, version=version, previous=previous, user=caller, time=time)
        )


def _check_owner(caller: str, model: NamedModel) -> None:
    if caller not in (ADMIN, model.owner):
        raise ForbiddenError(f"only {model.owner}, who owns the model, or the administrator may do this")


def _check_no_alias(model: NamedModel, aliases: Collection[str]) -> None:
    for alias in aliases:
        remedy = f"remove it with `paceline models unalias {model.name} {alias}`"
        raise ConflictError(f'version {model.aliases[alias]} has the alias "{alias}"; move that, or {remedy}')
