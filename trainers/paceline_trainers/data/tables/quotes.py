"""Tells quotes that are part of a text from those that enclose a cell, before they can join rows into one."""

import re
from collections.abc import Callable
from pathlib import Path


def settle_quotes(text: Path, separator: str, width: int, place: Callable[[int], str]) -> None:
    """Files with tabs often quote nothing, and are rewritten to say so. With another separator, it is in doubt."""
    if width == 1 or not (line := _stray_quote(text, separator, width)):
        return
    if separator != "\t":
        raise ValueError(
            f"{place(line)} has a quote that is not closed, and the lines below it look like rows of their own. Put "
            "that cell in quotes and double those within it; or, if it does span lines, save the table as Parquet"
        )
    with (
        text.open(encoding="utf-8", newline="\n") as lines,
        (quoted := text.with_suffix(".quoted")).open("w", encoding="utf-8", newline="") as file,
    ):
        for each in lines:
            file.write('"' + each[:-1].replace('"', '""').replace("\t", '"\t"') + '"\n' if '"' in each else each)
    quoted.replace(text)


def _stray_quote(text: Path, separator: str, width: int) -> int | None:
    """The first line whose quotes do not enclose cells, provided that every line is a whole row by itself."""
    mark, first = re.escape(separator), None
    cell = f'(?: ?"[^"]*+(?:""[^"]*+)*+" *+|(?! ?")[^{mark}]*+)'
    sound = re.compile(f"{cell}(?:{mark}{cell})*+\n?")
    with text.open(encoding="utf-8", newline="\n") as lines:
        for number, line in enumerate(lines, start=1):
            if not (quotes := line.count('"')) and not first:
                continue
            if quotes and first == number - 1 and separator != "\t":  # two lines of prose may each have one comma
                return None
            is_sound = not quotes or sound.fullmatch(line)
            if line.count(separator) != width - 1 and line != "\n" and not (is_sound and quotes and quotes % 2 == 0):
                return None
            first = first or (None if is_sound else number)
    return first
