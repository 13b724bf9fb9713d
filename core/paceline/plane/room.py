"""What a job must have on each worker's disk, and what to say when it does not fit."""

from collections.abc import Mapping

from paceline.spec import ScriptSpec, WorkloadSpec
from paceline.spec.resources import shown_bytes

LEAST_STREAM_CACHE_BYTES = 256 << 20


def least_stream_cache(dataset_bytes: int) -> int:
    return min(dataset_bytes // 10, LEAST_STREAM_CACHE_BYTES)


def needs_of(field: str, size: int, decoded_bytes: int, is_remote: bool, is_streamed: bool) -> dict[str, int]:
    """The bytes that one dataset takes, by their purposes."""
    if is_streamed:
        return {f"the cache of {field}": least_stream_cache(size), f"the sample of {field}": decoded_bytes}
    return {f"a copy of {field}": size * is_remote, f"unpacking or decoding {field}": decoded_bytes}


def asked_for(spec: WorkloadSpec) -> dict[str, int]:
    return {"`resources.disk`": spec.resources.disk or 0}


def needed(needs: Mapping[str, int]) -> str:
    """`needs` has the bytes for each purpose."""
    parts = [f"{shown_bytes(size)} for {purpose}" for purpose, size in needs.items() if size]
    return f"it needs {shown_bytes(sum(needs.values()))} of disk ({', '.join(parts)})"


def remedy(spec: WorkloadSpec) -> str:
    larger = "a worker whose PACELINE_HOME is on a larger disk"
    if spec.resources.disk:
        return f"Lower `resources.disk`, or add {larger}."
    if isinstance(spec, ScriptSpec):
        return f"Register the data in a folder that workers see, give an input in S3 `copy: false`, or add {larger}."
    section = "predict" if spec.kind == "predict" else "data"
    if spec.why_not_streamed() or spec.reads_own_data or getattr(spec, section).stream is True:
        return f"Add {larger}."
    return f"Set `{section}.stream: true`, for Parquet, JSON Lines, tars or images, or add {larger}."
