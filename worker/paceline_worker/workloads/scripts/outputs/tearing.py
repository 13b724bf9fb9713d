"""Evidence of whether a file was cut off while it was written: its own structure, and the traceback of the script."""

import ast
import json
import os
import re
import struct
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO

MAX_PARSED_BYTES = 1 << 24
WRITING_LINES = 10
"""A longer `with open(…)` is likelier to keep a record of the training than to save its result."""
_NEVER_EMPTY = (".pt", ".pth", ".ckpt", ".safetensors", ".npy", ".npz", ".pkl", ".pickle", ".json", ".h5", ".onnx")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LOG_WORD = re.compile(r"log|\.csv|\.jsonl", re.IGNORECASE)


def is_whole(name: str, file: IO[bytes]) -> bool | None:
    """None if its format does not tell. Nothing is unpickled."""
    start, size = file.read(16), os.fstat(file.fileno()).st_size
    if not size:
        return False if name.endswith(_NEVER_EMPTY) else None
    try:
        if start.startswith(b"PK\x03\x04"):
            return _is_whole_zip(file)
        if name.endswith(".safetensors") and start[8:9] == b"{":
            return _is_whole_safetensors(file, size)
        if start.startswith(b"\x93NUMPY"):
            return None if _has_all_rows(file, size) else False  # a memory map has its whole size from the start
        if name.endswith(".json") and size <= MAX_PARSED_BYTES:
            return _is_whole_json(start + file.read())
        if name.endswith((".pkl", ".pickle")) and start[:1] == b"\x80":
            return None if os.pread(file.fileno(), 1, size - 1) == b"." else False
    except (ValueError, KeyError, TypeError, RecursionError, struct.error, zipfile.BadZipFile):
        return False
    return None


def _is_whole_zip(file: IO[bytes]) -> bool | None:
    """torch.save and numpy.savez close their zip properly even when they raise, so it may just lack members."""
    with zipfile.ZipFile(file) as archive:
        names = [name.partition("/")[2] for name in archive.namelist()]
        if "version" not in names:
            return None
        if "data.pkl" not in names:
            return False
        pickled = archive.infolist()[names.index("data.pkl")]
        with archive.open(pickled) as member:
            has_tensors = b"_rebuild_" in member.read(MAX_PARSED_BYTES)
        return not has_tensors or any(name.startswith("data/") for name in names)


def _is_whole_safetensors(file: IO[bytes], size: int) -> bool | None:
    file.seek(0)
    if (length := struct.unpack("<Q", file.read(8))[0]) > MAX_PARSED_BYTES:
        return None
    tensors = (each for name, each in json.loads(file.read(length)).items() if name != "__metadata__")
    return bool(size == 8 + length + max((each["data_offsets"][1] for each in tensors), default=0))


def _has_all_rows(file: IO[bytes], size: int) -> bool:
    file.seek(0)
    header = file.readline(1 << 16)
    if not (found := re.search(rb"'descr': '.[biufc](\d+)'.*'shape': \(([\d, ]*)\)", header)):
        return header.endswith(b"\n")
    needed = int(found[1])
    for length in re.findall(rb"\d+", found[2]):
        needed *= int(length)
    return size >= file.tell() + needed


def _is_whole_json(data: bytes) -> bool | None:
    with suppress(ValueError):
        json.loads(data)
        return True
    # Many files of that name were never meant to be JSON, or have one object on each line.
    return False if data.count(b"{") + data.count(b"[") > data.count(b"}") + data.count(b"]") else None


def raised_while_writing(lines: Iterable[str], open_source: Callable[[str], IO[bytes]]) -> bool:
    """Whether a traceback in these lines passes through a `with open(…, "w")`."""
    for path, number in {found.groups() for line in lines if (found := _FRAME.search(line))}:
        with suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError), open_source(path) as file:
            for node in ast.walk(ast.parse(file.read(1 << 20))):
                if isinstance(node, ast.With) and node.body[0].lineno <= int(number) <= (node.end_lineno or 0):
                    is_short = (node.end_lineno or 0) - node.lineno <= WRITING_LINES
                    if is_short and any(_opens_for_writing(item.context_expr) for item in node.items):
                        return True
    return False


def _opens_for_writing(call: ast.expr) -> bool:
    if not isinstance(call, ast.Call) or _LOG_WORD.search(ast.unparse(call)):
        return False
    arguments = [*call.args, *(each.value for each in call.keywords)]
    return any(isinstance(each, ast.Constant) and re.fullmatch(r"[wx][bt+]*", str(each.value)) for each in arguments)
