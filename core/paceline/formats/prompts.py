"""The columns in which a language model finds its rows."""

from paceline.formats.rules import RULES, Since
from paceline.spec import DataSpec

FIELDS = ("messages", "prompt", "completion", "text")
SHAREGPT = ("conversations", "conversation", "interactions")


def field_names(data: DataSpec) -> dict[str, str]:
    """The column that holds each field."""
    if data.text and data.targets:
        return {"prompt": data.text[0], "completion": data.targets[0]}
    return {"text": data.text[0]} if data.text else {name: name for name in FIELDS}


def known_columns(data: DataSpec, rules: int = RULES, to_train: bool = True) -> list[str]:
    """The names that mark a table's header."""
    usual = [*FIELDS, *((*SHAREGPT, "instruction", "input") if rules >= Since.CHAT_FORMATS else ())]
    return [*field_names(data).values(), *([] if data.text and to_train else usual)]
