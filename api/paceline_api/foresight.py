"""Why a valid spec would fail at its start, as far as that can be told without torch and without decoding its data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import MappingProxyType
from typing import Any, NamedTuple

from paceline.errors import nearest
from paceline.formats import second_look
from paceline.formats.architecture import Architecture, parse_config
from paceline.formats.checkpoint import MANIFEST, Manifest
from paceline.formats.files.isolation import ReaderDiedError
from paceline.formats.files.streams import DataError, Opener
from paceline.formats.inspection import ArrayHeader, Inspection
from paceline.formats.pretrained import CONFIG, MAX_CONFIG_BYTES, PretrainedError, has_vocabulary
from paceline.formats.roles import BUILTINS, choose_columns
from paceline.formats.tables.headers import TableFormat
from paceline.formats.trained_on import TrainedOn, check_rows
from paceline.spec import JobSpec, PredictSpec, SpecError, WorkloadSpec
from paceline.spec.families.off_policy import OffPolicySpec
from paceline.spec.parents import Parent
from paceline.spec.training.pretrained import BASE_FIELD, TOKEN, PretrainedSpec
from paceline_control.services import Services
from paceline_control.storage import Storage
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import outputs, parents, pretrained
from paceline_control.store.models import Dataset

HUB_SECONDS = 5
MAX_MANIFEST_BYTES = 1 << 24


class FoundBase(NamedTuple):
    """What can be learned of a job's base model. If the hub cannot be reached from here, a worker's may yet be."""

    names: Sequence[str] = ()
    config: Mapping[str, Any] = MappingProxyType({})
    fault: str | None = None

    @property
    def architecture(self) -> Architecture | None:
        return Architecture.of(self.config)


def failures(services: Services, owner: str, stored: WorkloadSpec, base: FoundBase) -> list[str]:
    found = [*_of_data(services, owner, stored)]
    if isinstance(stored, JobSpec):
        found += [*_of_environment(stored), *_of_model(stored, base)]
    return [f"{field} {fault}" for field, fault in found]


Fault = tuple[str, str]
_FAILS = "would fail the job:"


def _of_data(services: Services, owner: str, spec: WorkloadSpec) -> Iterator[Fault]:
    for role, reference in () if spec.reads_own_data else spec.named_datasets().items():
        form, problem = "arrays", None
        if reference in BUILTINS:
            is_flat = len(BUILTINS[reference]["x"]) == 2
        else:
            inspection = Inspection(**(dataset := services.datasets.get(owner, reference)).inspection)
            form, problem = inspection.form or "", inspection.problem
            is_flat = form == "table" or max((len(a.shape) for a in (inspection.arrays or {}).values()), default=0) in (
                1,
                2,
            )
            if isinstance(spec, JobSpec) and role in spec.data.datasets():
                problem = _second_look(services, spec, role, dataset, form) if _needs_one(spec, form) else problem
        if problem and role != "code":
            yield spec.field_of(role), f"cannot be read, so the job would fail: {problem}"
        elif role == "train" and isinstance(spec, JobSpec):
            network = spec.trainer.network_name
            if network in ("cnn", "resnet") and is_flat:
                yield "trainer.network", f"{_FAILS} {network} needs images, and data.train has flat rows; use auto"
            if network == "tabular" and form == "images":
                yield "trainer.network", f"{_FAILS} tabular needs a table, and data.train holds images; use cnn"


def _needs_one(spec: JobSpec, form: str) -> bool:
    data = spec.data
    return bool(data.targets if form == "images" else form == "table" and (data.columns or data.sheet))


def _second_look(services: Services, spec: JobSpec, role: str, dataset: Dataset, form: str) -> str | None:
    (names, open_file), data, limits = _files(services, dataset), spec.data, services.settings.limits
    try:
        if form == "images" and role == "train" and second_look.lacks_metadata(names, open_file, limits):
            return "data.target names a column, and the images have no metadata.csv; leave it out to use their folders"
        if form == "table":
            columns = second_look.columns_of(
                names, open_file, limits, TableFormat(columns=data.columns, sheet=data.sheet)
            )
            for view in data.by_view() if columns and spec.trainer.reads == "rows" else ():
                choose_columns(columns or [], view, role, spec.trainer.labels)
    except ReaderDiedError:  # a job may use more memory and time
        pass
    except (DataError, SpecError) as error:
        return str(error)
    return None


def _files(services: Services, dataset: Dataset) -> tuple[list[str], Opener]:
    files = services.datasets.objects(dataset)
    storage = Storage(dataset.source, create=False) if dataset.source else services.storage
    return list(files), lambda name: storage.open(files[name]["key"])


def check_prediction(services: Services, owner: str, spec: WorkloadSpec) -> None:
    """Raises SpecError if the model cannot read the data. What a job has yet to make is left to the worker."""
    if not (isinstance(spec, PredictSpec) and (reference := spec.named_datasets().get("data"))):
        return
    if not (model := _trained_on(services, spec.parents()["predict"])):
        return
    if reference in BUILTINS:
        arrays = {name: ArrayHeader(shape=tuple(shape), dtype="") for name, shape in BUILTINS[reference].items()}
        check_rows(reference, Inspection(form="arrays", arrays=arrays), [], spec.predict.keep, *model, lambda _: None)
        return
    dataset = services.datasets.get(owner, reference)

    def read_columns(form: TableFormat) -> list[str] | None:
        try:
            return second_look.columns_of(*_files(services, dataset), services.settings.limits, form)
        except (ReaderDiedError, DataError):  # the job says what is wrong with it
            return None

    names = [each["name"] for each in dataset.files]
    check_rows(dataset.name, Inspection(**dataset.inspection), names, spec.predict.keep, *model, read_columns)


def _trained_on(services: Services, model: Parent) -> tuple[JobSpec, TrainedOn] | None:
    with services.database.read() as session:
        file = parents.files_of(session, model).get(MANIFEST)
    if not file or file["size"] > MAX_MANIFEST_BYTES:
        return None
    try:
        manifest = Manifest.model_validate_json(outputs.open_stored(services.storage, file).read())
        return JobSpec.model_validate(manifest.spec), TrainedOn.model_validate(manifest.data.get("inputs", {}))
    except ValueError:  # a script's own file of that name
        return None


def _of_environment(spec: JobSpec) -> Iterator[Fault]:
    if isinstance(spec.trainer, OffPolicySpec) and (name := spec.trainer.environment) and not spec.factories():
        from gymnasium import registry  # few services ever need it

        if name not in registry and not any(each.name == name for each in registry.values()):
            hint = f' Did you mean "{likely}"?' if (likely := nearest(name, registry)) else ""
            yield "trainer.environment", f'{_FAILS} Gymnasium has no environment "{name}".{hint}'


def base_of(services: Services, owner: str, spec: WorkloadSpec) -> FoundBase:
    if not (network := spec.base_model()):
        return FoundBase()
    try:
        return _read_base(services, owner, network, spec.secrets)
    except PretrainedError as error:
        return FoundBase(fault=None if spec.secrets else str(error))  # with a token, its worker's hub may give more


def _read_base(services: Services, owner: str, network: PretrainedSpec, secrets: Sequence[str]) -> FoundBase:
    with services.database.read() as session:
        dataset = pretrained.find(session, owner, network)
        files = parents.files_of(session, network.parent) if network.parent else {}
    if network.parent:
        if not (config := outputs.config_of(files)):
            return FoundBase()
        return FoundBase(
            [name.rpartition("/")[2] for name in files], parse_config(outputs.open_stored(services.storage, config))
        )
    if dataset:
        names, open_file = _files(services, dataset)
        return FoundBase(names, parse_config(open_file(CONFIG)))
    from paceline.hub import HubDownError, HubModel  # its library is slow to import

    token = services.secrets.values(owner, secrets).get(TOKEN) or (None if owner == ADMIN else False)
    with TemporaryDirectory() as folder, suppress(HubDownError):
        model = HubModel(network.pretrained, token, Path(folder), HUB_SECONDS)
        names = model.pin()
        if model.size([CONFIG]) <= MAX_CONFIG_BYTES:
            return FoundBase(names, parse_config(model.fetch([CONFIG])[CONFIG].open("rb")))
    return FoundBase()


def _of_model(spec: JobSpec, base: FoundBase) -> Iterator[Fault]:
    names, config, fault = base
    if fault:
        yield BASE_FIELD, f"{_FAILS} {fault}"
    if not (network := spec.base_model()):
        return
    what = f"{_FAILS} {network.pretrained} is a {config.get('model_type')} model"
    is_encoder = "type_vocab_size" in config or "ForMaskedLM" in str(config.get("architectures"))
    if spec.kind != "language_model":
        if config.get("is_encoder_decoder"):
            yield BASE_FIELD, f"{what}, which Paceline cannot classify with; choose an encoder"
    elif config and (
        config.get("is_encoder_decoder") or (is_encoder and not config.get("is_decoder")) or not has_vocabulary(names)
    ):
        yield BASE_FIELD, f"{what}, and not a causal language model with a tokenizer, such as GPT-2 or Llama"
