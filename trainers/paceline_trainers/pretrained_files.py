"""Finds a base model's files on this machine: for a job, for `train` with no service, and for a checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path

from paceline.errors import PacelineError
from paceline.formats.checkpoint import MANIFEST, CheckpointError, StoredFile, read_manifest
from paceline.formats.pretrained import LINK, TOOL_TEMPLATE, PretrainedError, is_weights, used_files
from paceline.formats.rules import RULES, Since
from paceline.spec.training.pretrained import BASE, PretrainedSpec
from paceline_trainers.data.cache import Location
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.stored import StoredModel

GivenBase = Path | Mapping[str, Path] | Location
"""A base model's folder, its files by name, or those with a cache for their export."""


def classes_of_transformers() -> list[str]:
    import transformers

    return dir(transformers)


def open_base(network: PretrainedSpec, context: DataContext) -> PretrainedBase:
    """A job's base. One that resumes must find the very files that it began with."""
    location = context.locations[BASE]
    names, earlier = used_files(location.name, paths := location.files), context.resumed and context.resumed.base
    if earlier and earlier.rules < Since.CHAT_FORMATS:
        names = [name for name in names if name != TOOL_TEMPLATE]

    def link_and_hash(folder: Path) -> None:
        (folder / LINK).mkdir()
        found = PretrainedBase(name="", files={}, needed=False)
        for name in names:
            (folder / LINK / name).symlink_to(paths[name].resolve())
            found.files[name] = StoredFile.of(paths[name])
            context.alive()
        for name, path in location.made_from.items():
            found.made_from[name] = StoredFile.of(path)
            context.alive()
        (folder / "files.json").write_text(found.model_dump_json())

    folder = location.decoded(["base", [(name, str(paths[name])) for name in names]], link_and_hash)
    found = PretrainedBase.model_validate_json((folder / "files.json").read_bytes())
    if earlier and earlier.stored != found.stored:
        raise PretrainedError(f"the files of {location.name} are no longer those that the job began with")
    base = earlier or found.model_copy(update={"name": location.name, "needed": network.keeps_base, "rules": RULES})
    base.files = found.files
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
            return Location(base.name, cache, {name: folder.resolve() / name for name in base.stored})
        if network.is_on_hub:  # files of a commit come from the hub's cache, with no request
            return Location(base.name, cache, HubModel(network.pretrained).fetch(base.files))
    if not network.is_on_hub:
        raise PretrainedError(f"{network.pretrained} is in a service; with no service, name the model's folder")
    model = HubModel(network.pretrained)
    files = model.download(model.pin(), classes_of_transformers)
    network.pretrained = model.reference
    return Location(model.reference, cache, files)


def gather_base(
    stored: StoredModel, checkpoint: Path, given: GivenBase | None, into: Path, export: Callable[[Location], Location]
) -> None:
    """Put all that building a checkpoint's network reads into one folder, once it has matched its hashes."""
    base, network = stored.data.base, stored.spec.base_model()
    if not (base and network):
        raise CheckpointError(f"{checkpoint} is damaged: its spec names no pretrained model")
    read_manifest(checkpoint, needed=tuple(base.carried))
    files = {name: checkpoint / carried for carried, name in base.carried.items()}
    if base.needed:
        if not isinstance(given, Location):
            found = _weights(base, network, given or base.find(checkpoint / LINK))
            given = Location(base.name, into.with_name("exports"), found)
        for name in [MANIFEST] if base.made_from else base.weights:  # a manifest vouches for the other files
            if not ((path := given.files.get(name)) and path.is_file()) or StoredFile.of(path) != base.stored.get(name):
                fault = f"is not the file of {base.name} that this checkpoint was trained on"
                raise CheckpointError(f"{path or name} {fault}")
        paths = export(given).files
        files |= {name: paths[name] for name in (filter(is_weights, paths) if base.made_from else base.weights)}
    into.mkdir()
    for name, path in files.items():
        (into / name).symlink_to(path.resolve())
    base.place(into)


def _weights(
    base: PretrainedBase, network: PretrainedSpec, found: Path | Mapping[str, Path] | None
) -> Mapping[str, Path]:
    if found:
        return {name: found / name for name in base.made_from or base.weights} if isinstance(found, Path) else found
    lack = (
        f"the checkpoint holds only what was trained, and needs the weights of {base.name}. Run `paceline download` "
        f"for its job on this machine, or put that model's files in the checkpoint's folder `{LINK}`"
    )
    if not network.is_on_hub:
        raise CheckpointError(lack)
    from paceline.hub import HubModel

    try:
        return HubModel(network.pretrained).fetch(base.weights)
    except PacelineError as error:
        raise CheckpointError(f"{lack}. The hub did not help: {error}") from None
