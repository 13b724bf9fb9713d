"""Reads a base model's settings and its tokenizer, and says what is wrong with a model that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from transformers.utils import logging

from paceline.errors import PacelineError
from paceline.formats.pretrained import PretrainedError, check_settings, has_vocabulary
from paceline.spec.training.pretrained import BASE_FIELD
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.engine import TrainingError
from paceline_trainers.pretrained_files import classes_of_transformers

LOCAL_AND_SAFE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
MAX_LAYERS = 1000
NO_LIMIT = 1 << 20


def refusal(base: PretrainedBase, fault: str) -> TrainingError:
    return TrainingError("data", f"{BASE_FIELD}: {base.name} {fault}")


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, and its warnings of new heads and missing masks, which are by design."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def explained(base: PretrainedBase, what: str) -> Iterator[None]:
    """A damaged file makes transformers raise errors of many classes."""
    try:
        with quietly():
            yield
    except PretrainedError as error:
        raise TrainingError("data", f"{BASE_FIELD}: {error}") from None
    except PacelineError:
        raise
    except Exception as error:
        said = " ".join(str(error).replace(str(base.folder), base.name).split())[:400]
        if "Cannot allocate memory" in said:  # as when its weights are mapped
            raise MemoryError(said) from error
        raise refusal(base, f"has {what} that cannot be loaded: {type(error).__name__}: {said}") from error


def read_config(base: PretrainedBase) -> Any:
    with explained(base, "a config"):
        check_settings(base.name, {each.name: each for each in base.folder.iterdir()}, classes_of_transformers)
        config = transformers.AutoConfig.from_pretrained(base.folder, **LOCAL_AND_SAFE)
        if (getattr(config, "num_hidden_layers", None) or 0) > MAX_LAYERS:
            raise refusal(base, f"has more than {MAX_LAYERS:,} layers")
    vars(config).pop("auto_map", None)  # or an export would name files of code that it lacks
    return config


def read_tokenizer(base: PretrainedBase) -> Any:
    if not has_vocabulary(base.files):  # transformers would make one up, to which every word is unknown
        raise refusal(base, "has no tokenizer. If it is a model of text, call save_pretrained on its tokenizer too")
    with explained(base, "a tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder, **LOCAL_AND_SAFE)
    tokenizer.padding_side = tokenizer.truncation_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token is None:
        raise refusal(base, "has a tokenizer with neither a padding token nor an end token")
    return tokenizer


def check_vocabulary(base: PretrainedBase, config: Any, highest: int) -> None:
    """`highest` is the largest id among a dataset's tokens."""
    if highest >= (size := getattr(config.get_text_config(), "vocab_size", NO_LIMIT)):
        raise refusal(base, f"has embeddings for {size:,} tokens, and its tokenizer gives the id {highest:,}")


def context_length(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or NO_LIMIT
    reserved = 2 if positions % 64 == 2 else 0  # RoBERTa and its kin have 514 positions, for 512 tokens
    return int(min(positions - reserved if positions > 0 else NO_LIMIT, tokenizer.model_max_length))


def choose_max_tokens(given: int | None, base: PretrainedBase, limit: int, usual: int) -> int:
    if given and given > limit:
        raise TrainingError("data", f"data.max_tokens: is {given:,}, and {base.name} takes up to {limit:,} tokens")
    return given or min(limit, usual)
