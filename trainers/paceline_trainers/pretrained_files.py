"""Finds a base model's files on this machine: for a job, for `train` with no service, and for a checkpoint."""

from collections.abc import Mapping
from pathlib import Path

from paceline.errors import PacelineError
from paceline.formats.checkpoint import CheckpointError, StoredFile, read_manifest
from paceline.formats.pretrained import LINK, TOOL_TEMPLATE, PretrainedError, used_files
from paceline.formats.rules import RULES, Since
from paceline.spec.training.pretrained import BASE, PretrainedSpec
from paceline_trainers.data.cache import Location
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.stored import StoredModel


def classes_of_transformers() -> list[str]:
    import transformers

    return dir(transformers)


def open_base(network: PretrainedSpec, context: DataContext) -> PretrainedBase:
    """A job's base. One that resumes must find the very files that it began with."""
    location = context.locations[BASE]
    names, earlier = used_files(location.name, location.files), context.resumed and context.resumed.base
    if earlier and earlier.rules < Since.CHAT_FORMATS:
        names = [name for name in names if name != TOOL_TEMPLATE]

    def link_and_hash(folder: Path) -> None:
        (folder / LINK).mkdir()
        files = {}
        for name in names:
            (folder / LINK / name).symlink_to(location.files[name].resolve())
            files[name] = StoredFile.of(location.files[name])
            context.alive()
        (folder / "files.json").write_text(PretrainedBase(name="", files=files, needed=False).model_dump_json())

    folder = location.decoded(["base", [(name, str(location.files[name])) for name in names]], link_and_hash)
    files = PretrainedBase.model_validate_json((folder / "files.json").read_bytes()).files
    base = earlier or PretrainedBase(name=location.name, files=files, needed=network.keeps_base, rules=RULES)
    if base.files != files:
        raise PretrainedError(f"the files of {location.name} are no longer those that the job began with")
    base.place(folder / LINK)
    return base


def local_base(network: PretrainedSpec, paths: list[Path] | None, earlier: Path | None, cache: Path) -> Location:
    """With no service. A hub's model is pinned in `network`, to the commit of an `earlier` checkpoint if it has one."""
    if paths:
        return Location(paths[0].parent.name, cache, {path.name: path for path in paths})
    from paceline.hub import HubModel

    stored = StoredModel(earlier, needed=()) if earlier else None
    theirs, base = (stored.spec.base_model(), stored.data.base) if stored else (None, None)
    if earlier and theirs and base and network.pretrained in (theirs.pretrained, theirs.repository):
        network.pretrained = theirs.pretrained
        if folder := base.find(earlier / LINK):
            return Location(base.name, cache, {name: folder.resolve() / name for name in base.files})
        if not network.is_uploaded:  # files of a commit come from the hub's cache, with no request
            return Location(base.name, cache, HubModel(network.pretrained).fetch(base.files))
    if network.is_uploaded:
        raise PretrainedError(f"{network.pretrained} is an upload; with no service, name the model's folder")
    model = HubModel(network.pretrained)
    files = model.download(model.pin(), classes_of_transformers)
    network.pretrained = model.reference
    return Location(model.reference, cache, files)


def gather_base(stored: StoredModel, checkpoint: Path, given: Path | Mapping[str, Path] | None, into: Path) -> None:
    """Put all that building a checkpoint's network reads into one folder, once it has matched its hashes."""
    base, network = stored.data.base, stored.spec.base_model()
    if not (base and network):
        raise CheckpointError(f"{checkpoint} is damaged: its spec names no pretrained model")
    read_manifest(checkpoint, needed=tuple(base.carried))
    files = {name: checkpoint / carried for carried, name in base.carried.items()}
    if base.needed:
        weights = _weights(base, network, given or base.find(checkpoint / LINK))
        for name in base.weights:
            if not (name in weights and weights[name].is_file()) or StoredFile.of(weights[name]) != base.files[name]:
                found = weights.get(name, name)
                raise CheckpointError(f"{found} is not the file of {base.name} that this checkpoint was trained on")
            files[name] = weights[name]
    into.mkdir()
    for name, path in files.items():
        (into / name).symlink_to(path.resolve())
    base.place(into)


def _weights(
    base: PretrainedBase, network: PretrainedSpec, found: Path | Mapping[str, Path] | None
) -> Mapping[str, Path]:
    if found:
        return {name: found / name for name in base.weights} if isinstance(found, Path) else found
    lack = (
        f"the checkpoint holds only what was trained, and needs the weights of {base.name}. Run `paceline download` "
        f"for its job on this machine, or put that model's files in the checkpoint's folder `{LINK}`"
    )
    if network.is_uploaded:
        raise CheckpointError(lack)
    from paceline.hub import HubModel

    try:
        return HubModel(network.pretrained).fetch(base.weights)
    except PacelineError as error:
        raise CheckpointError(f"{lack}. The hub did not help: {error}") from None
