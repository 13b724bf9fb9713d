"""Reads a size as people type it, wherever one is given: in a spec, a limit or a setting."""

import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import ByteSize, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z]*)\s*", re.IGNORECASE)


def _whole(value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
    """pydantic reads only the start of a text, so that `1,000 GB` would be 1 byte. Kubernetes writes 64Gi."""
    if isinstance(value, str) and "," in value:
        raise ValueError("must have no comma, which could mean thousands or a fraction; write 1000 GB or 2.5 GB")
    with suppress(ValidationError):
        if not isinstance(value, str | bool):
            return parse(value)
        if found := _SIZE.fullmatch(str(value)):
            return parse(found[1] + found[2].lower() + "b" * found[2].lower().endswith("i"))
    raise ValueError("must be a size with its unit, such as 64GB, 2.5 TB or 64GiB")


Bytes = Annotated[ByteSize, WrapValidator(_whole)]
