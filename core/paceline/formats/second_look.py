"""Reads a dataset's headers again for one spec, which may say where a table's names are, or need labels for images."""

from collections.abc import Collection
from typing import Any

from paceline.formats.files.archives import ZIP, members, open_zip
from paceline.formats.files.isolation import isolated
from paceline.formats.files.streams import Opener, naming, peek
from paceline.formats.inspection import ALLOWANCE, table_columns
from paceline.formats.limits import Limits
from paceline.formats.shards import is_image, is_metadata, shard_files
from paceline.formats.tables.headers import TableFormat


def columns_of(names: Collection[str], open_file: Opener, limits: Limits, form: TableFormat) -> list[str] | None:
    """Raises DataError if the table cannot be read so."""
    found = isolated(_columns, names, open_file, ALLOWANCE, limits=limits.model_dump(), form=form.model_dump())
    return list(found) if found else None


def _columns(names: Collection[str], open_file: Opener, limits: dict[str, Any], form: dict[str, Any]) -> Any:
    return table_columns(names, open_file, Limits(**limits), TableFormat(**form))


def lacks_metadata(names: Collection[str], open_file: Opener, limits: Limits) -> bool:
    """Whether images surely have no table beside them. A tar would have to be read to its end."""
    if shard_files(names):
        return False
    if any(map(is_image, names)):
        return not any(map(is_metadata, names))
    return bool(isolated(_zip_lacks_metadata, names, open_file, ALLOWANCE, limits=limits.model_dump()))


def _zip_lacks_metadata(names: Collection[str], open_file: Opener, limits: dict[str, Any]) -> bool:
    checked = Limits(**limits)
    with naming(name := next(iter(names))), open_file(name) as file:
        inside = list(members(open_zip(file, checked), checked)) if peek(file).startswith(ZIP) else []
    return any(map(is_image, inside)) and lacks_metadata(inside, open_file, checked)
