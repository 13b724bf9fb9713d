"""The files of a base model: which of a folder's are used, what they may not ask for, and where a client keeps them."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError

from paceline.errors import PacelineError, first_few
from paceline.formats.checkpoint import (
    COMMON_WEIGHTS,
    MANIFEST,
    CheckpointError,
    FileName,
    Manifest,
    StoredFile,
    files_for,
)
from paceline.formats.files.digests import dataset_sha256
from paceline.home import Home

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
PROCESSOR = "preprocessor_config.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "tool_use.jinja"
"""The chat template for rows with tools. A base's files lie side by side, so here it is without its folder."""
SAVED_TOOL_TEMPLATE = f"additional_chat_templates/{TOOL_TEMPLATE}"
"""Where transformers saves it."""
LINK = "base"
"""In a downloaded checkpoint, the folder with the base model's files."""
MAX_CONFIG_BYTES = 1 << 24
MAX_SMALL_BYTES = 1 << 27
"""Of each file that is not weights. Every checkpoint carries those."""

_WHOLE = "model.safetensors"
_SHARD = r"model(\.safetensors)?-\d{1,9}-of-\d{1,9}\.safetensors"
_WEIGHTS = rf"model\.safetensors(\.index\.json)?|{_SHARD}"
_VOCABULARY = r"tokenizer\.json|vocab\.(txt|json)|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model"
_SETTINGS = r"((generation|tokenizer|preprocessor)_)?config\.json|(special_tokens_map|added_tokens)\.json"
_USED = rf"{_WEIGHTS}|{_VOCABULARY}|{_SETTINGS}|merges\.txt|(chat_template|tool_use)\.jinja"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_ADAPTER = "adapter_config.json"
_CARRIED = ("tokenizer/", "processor/")
_TRAINERS_SAVE = re.compile(r"(?:^|/)checkpoint-(\d{1,18})/")
"""A folder in which Hugging Face's Trainer has saved a step."""

File = TypeVar("File")


class PretrainedError(PacelineError):
    """A pretrained model cannot be used, and another attempt would find the same."""


def is_weights(name: str) -> bool:
    return bool(re.fullmatch(_WEIGHTS, name))


def has_vocabulary(names: Collection[str]) -> bool:
    return any(re.fullmatch(_VOCABULARY, name) for name in names)


def is_model(names: Collection[str]) -> bool:
    return CONFIG in names and (_WHOLE in names or INDEX in names)


def used_files(model: str, names: Collection[str]) -> list[str]:
    """Those of a folder's or a repository's files that are read. No code and no pickle is among them."""
    if _ADAPTER in names and not is_model(names):
        raise PretrainedError(
            f"{model} is an adapter, and not a whole model; merge it into its base model, and name that"
        )
    if CONFIG not in names:
        raise PretrainedError(f"{model} has no {CONFIG}, so it is not a model in the format of transformers")
    if not is_model(names):
        if pickled := [name for name in sorted(names) if name.endswith(_PICKLES) and "training_args" not in name]:
            raise PretrainedError(
                f"{model} has only pickled weights ({pickled[0]}), and loading those can run code. Paceline loads only "
                "safetensors. If you trust it, load it yourself, call save_pretrained, and name that folder"
            )
        raise PretrainedError(f"{model} has no weights in safetensors: neither {_WHOLE} nor {INDEX}")
    used = [name for name in sorted(names) if re.fullmatch(_USED, name) or name == SAVED_TOOL_TEMPLATE]
    return [name for name in used if name == _WHOLE or not is_weights(name)] if _WHOLE in names else used


def is_checkpoint(names: Collection[str]) -> bool:
    """Whether these are a built-in trainer's files, which must be exported before transformers can load them."""
    return MANIFEST in names and CONFIG not in names and (_WHOLE in names or COMMON_WEIGHTS in names)


def model_folder(model: str, names: Collection[str], path: str | None = None) -> str:
    """Where among a script's files it saved its model, as the start of their names.

    A model that the script saved itself goes before the steps that its Trainer saved, and of those the latest counts.
    """
    within = f"{path}/" if path else ""
    split = (name.rpartition("/") for name in names if name.startswith(within))
    folders = sorted({folder + slash for folder, slash, name in split if name in (_WHOLE, INDEX, "pytorch_model.bin")})
    whole = [each for each in folders if f"{each}{CONFIG}" in names]
    adapters = [name.removesuffix(_ADAPTER) for name in names if name.startswith(within) and name.endswith(_ADAPTER)]
    steps = {each: _step_of(each.removeprefix(within)) for each in whole or adapters}
    if not steps:
        where = f' in "{path}"' if path else ""
        raise PretrainedError(
            f"{model} has no model of transformers{where}. Have its script call save_pretrained, or save_model"
        )
    latest = [each for each, step in steps.items() if step == max(steps.values())]
    # A folder within a model's is a part of it, as are the modules of sentence-transformers.
    if others := [each for each in latest if not each.startswith(latest[0])]:
        listed = first_few([each.removesuffix("/") for each in (latest[0], *others)], 5)
        raise PretrainedError(f"{model} has several models ({listed}); choose one with `path`, or save only one")
    return latest[0]


def _step_of(folder: str) -> float:
    return int(found[1]) if (found := _TRAINERS_SAVE.search(folder)) else float("inf")


def saved_model(model: str, files: Mapping[str, File], path: str | None = None) -> dict[str, File]:
    """The files of the model that a script saved, by their names in its folder. No pickle is among them."""
    folder = model_folder(model, files, path)
    inside = {name.removeprefix(folder): file for name, file in files.items() if name.startswith(folder)}
    used_files(model, inside)
    return {name: file for name, file in inside.items() if not (name.endswith(_PICKLES) or _TRAINERS_SAVE.search(name))}


def sources_of(model: str, stack: Sequence[Mapping[str, File]]) -> dict[str, File]:
    """The files that a base model is made from. `stack` has a job's files, then its base's, and so on down.

    A checkpoint's base lies in its folder `LINK`, as it does after a download.
    """
    sources: dict[str, File] = {}
    for depth, files in enumerate(stack):
        if is_checkpoint(files):
            carried = [name for name in files if name.startswith(_CARRIED)]
            if not carried:
                raise PretrainedError(f"{model} did not begin as a pretrained model, so transformers cannot load it")
            used = {name: files[name] for name in (MANIFEST, *files_for([_WHOLE], files), *carried)}
        else:
            saved = saved_model(model, files)
            used = {name.rpartition("/")[2]: saved[name] for name in used_files(model, saved)}
        sources |= {f"{LINK}/" * depth + name: file for name, file in used.items()}
    return sources


def check_settings(model: str, files: Mapping[str, Path], known: Callable[[], Collection[str]]) -> None:
    """Refuse a model that asks for code or for other files. `known` gives the names of transformers' own classes."""
    for name, path in files.items():
        if not name.endswith(".safetensors") and path.stat().st_size > MAX_SMALL_BYTES:
            raise PretrainedError(f"{name} of {model} is larger than {MAX_SMALL_BYTES >> 20} MiB")
    for name in (CONFIG, "tokenizer_config.json", PROCESSOR):
        settings = _read_json(model, name, files[name]) if name in files else {}
        # Code is named as `module.Class`. Phi-4-mini also lists the repository that its tokenizer came from.
        named = [text for key, text in _texts(settings.get("auto_map")) if not _is_tokenizers_origin(key, text)]
        classes = [text.rpartition(".")[2].removesuffix("Fast") for text in named]
        foreign = [each for each in classes if each not in known()]
        foreign += [text for key, text in _texts(settings) if "_implementation" in key and "/" in text]
        if foreign:
            raise PretrainedError(
                f"{model} needs remote code ({foreign[0][:200]}, named in its {name}), and Paceline runs none. "
                "Choose a model that transformers itself supports, or train this one with a script"
            )
        if settings.get("quantization_config"):
            raise PretrainedError(
                f"{model} is quantized, and cannot be trained here; name the model that it was made from"
            )
    if INDEX in files:
        for _, shard in _texts(_read_json(model, INDEX, files[INDEX]).get("weight_map")):
            if not re.fullmatch(_SHARD, shard):  # transformers would unpickle a file of another name
                raise PretrainedError(f'{INDEX} of {model} names "{shard[:200]}", which is not a shard in safetensors')


def _is_tokenizers_origin(key: str, text: str) -> bool:
    return key.endswith(".AutoTokenizer") and "/" in text and "--" not in text


def _read_json(model: str, name: str, path: Path) -> dict[str, Any]:
    with path.open("rb") as file, suppress(ValueError, RecursionError):
        if isinstance(settings := json.loads(file.read(MAX_CONFIG_BYTES)), dict):
            return settings
    raise PretrainedError(f"{name} of {model} is not a JSON object of up to {MAX_CONFIG_BYTES >> 20} MiB")


def _texts(value: object) -> Iterator[tuple[str, str]]:
    """Each string within some JSON, with the last two keys that lead to it."""
    pending = [("", "", value)]
    while pending:
        above, key, value = pending.pop()
        if isinstance(value, str):
            yield f"{above}.{key}", value
        elif isinstance(value, dict):
            pending += [(key, name, each) for name, each in value.items()]
        elif isinstance(value, list):
            pending += [(above, key, each) for each in value]


class BaseFiles(BaseModel):
    """How a checkpoint names its base model."""

    name: str
    """ID@COMMIT, the name of the folder that was uploaded, or the id of the job that made it."""
    files: dict[Annotated[str, Field(pattern=f"^({_USED})$")], StoredFile]
    needed: bool
    """Whether the checkpoint lacks frozen weights, which only the base has."""
    made_from: dict[FileName, StoredFile] = Field({}, exclude_if=lambda files: not files)
    """If it is the export of a checkpoint, its `sources_of`. Those identify it, as another CPU may round a merge
    otherwise, and another release of transformers writes other settings."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self | None:
        try:
            return cls.model_validate(found) if (found := manifest.data.get("base")) else None
        except ValidationError as error:
            raise CheckpointError(f"the manifest's base model is damaged: {error.errors()[0]['msg']}") from None

    @property
    def stored(self) -> dict[str, StoredFile]:
        """The files that the service has of it, and a client downloads."""
        return self.made_from or self.files

    @property
    def sha256(self) -> str:
        return dataset_sha256({"": ""} | {name: file.sha256 for name, file in self.stored.items()})

    @property
    def weights(self) -> list[str]:
        return list(filter(is_weights, self.files))

    @property
    def carried(self) -> dict[str, str]:
        """The files that each checkpoint has a copy of: their names there, and in the base."""
        folder = "tokenizer" if has_vocabulary(self.files) else "processor"
        return {f"{folder}/{name}": name for name in self.files if not is_weights(name)}

    @property
    def home(self) -> Home:
        return Home.of_client()

    @property
    def shelf(self) -> Path:
        """Where this machine keeps it, once for all the checkpoints that are downloaded."""
        return self.home.path / "bases" / self.sha256

    def find(self, *folders: Path) -> Path | None:
        """The first of `folders` that has its weights, or else the shelf if that has."""
        names = self.made_from or self.weights
        return next((each for each in (*folders, self.shelf) if all((each / name).is_file() for name in names)), None)


def link(checkpoint: Path, base: Path) -> None:
    """Let a checkpoint's folder lead to its base, so that a copy that follows links is complete."""
    with suppress(OSError):  # Windows has no links for most users, and a folder of that name stays
        if (checkpoint / LINK).is_symlink():
            (checkpoint / LINK).unlink()
        (checkpoint / LINK).symlink_to(base.absolute(), target_is_directory=True)
