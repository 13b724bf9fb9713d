"""A checkpoint is the union of the shards that a job's workers store, and is listed when it has them all."""

from collections.abc import Iterator, Sequence

from sqlalchemy import select, text
from sqlalchemy.orm import Session

from paceline.formats.checkpoint import CheckpointError, is_mere_log
from paceline.plane.records import StoredShard
from paceline_control.store.contents import checkpoints, garbage
from paceline_control.store.models import Checkpoint, CheckpointShard, Job, Json

MANY_FILES = 5000
"""To list so many can take seconds between two statements, which PostgreSQL would take for a frozen client."""


def add(session: Session, job: Job, shard: StoredShard) -> Json | None:
    """Returns the fields of the checkpoint that this shard completes, if that is to be listed."""
    files = shard.fields["files"]
    if not all(garbage.is_of_job(file["key"], job.id) for file in files.values()):
        raise CheckpointError("a checkpoint lists an object that is not its job's")
    if len(files) > MANY_FILES and session.get_bind().dialect.name == "postgresql":
        session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 60000"))
    earlier = session.scalars(select(CheckpointShard).where(CheckpointShard.job_id == job.id)).all()
    new = CheckpointShard(job_id=job.id, serial=shard.serial, node=shard.node, shards=shard.shards, fields=shard.fields)
    session.add(new)
    rows = sorted([*earlier, new], key=lambda row: row.node)
    if len(same := [row.fields for row in rows if row.serial == new.serial]) < new.shards:
        return None
    # Each worker's latest shard stays, as its next one refers to those files.
    for older in (row for row in rows if row.serial < new.serial):
        garbage.discard_files(session, older.fields["files"], [each["files"] for each in same])
        session.delete(older)
    return _if_changed(_union(same), checkpoints.of_job(session, job.id)) if shard.if_changed else _union(same)


def _if_changed(whole: Json, listed: Sequence[Checkpoint]) -> Json | None:
    """Its details then say whether it has `only_logs`, and whether it has anything `new` but logs, by its bytes."""
    before, hashes = _hashes(listed[-1].files if listed else {}), _hashes(whole["files"])
    links_before = listed[-1].details.get("links", {}) if listed else {}
    if (hashes, whole["details"].get("links", {})) == (before, links_before) or not hashes:
        return None
    aside = whole["details"].get("aside", {})
    contents = {sha256 for name, sha256 in hashes.items() if not (is_mere_log(name) or name in aside)}
    whole["details"] |= {"only_logs": not contents, "new": bool(contents.difference(before.values()))}
    return whole


def _hashes(files: Json) -> dict[str, str]:
    return {name: file["sha256"] for name, file in files.items()}


def _union(shards: list[Json]) -> Json:
    """Every worker began with the same files. What any has changed or deleted counts.

    Where a worker's file differs from an earlier worker's, it is kept too, as a variant: under `node-N/`.
    """
    everywhere = set.intersection(*(set(shard["files"]) for shard in shards))
    files = {name: file for name, file in shards[0]["files"].items() if name in everywhere}
    details: Json = {}
    for shard in reversed(shards):
        for key, value in shard["details"].items():
            details[key] = details.get(key, {}) | value if isinstance(value, dict) else value
    variants = {tuple(origin): name for name, origin in details.get("variants", {}).items()}
    taken: set[str] = set()
    folders = (
        {folder for shard in shards for name in shard["files"] for folder in _above(name)} if shards[1:] else set()
    )
    for node, shard in enumerate(shards):
        untouched = set(shard["untouched"])
        for name, file in ((name, file) for name, file in shard["files"].items() if name not in untouched):
            variant = variants.get((node, name))
            if name in files and files[name]["sha256"] == file["sha256"]:
                files.pop(variant, None)
            else:
                stored = name
                if variant or name in taken or name in folders:
                    stored = variants[node, name] = variant or _variant_name(node, name, shards)
                files[stored] = file
                if stamp := shard["details"].get("files", {}).get(name):
                    details["files"][stored] = stamp
            taken.add(name)
    if variants:
        for (_, name), variant in variants.items():
            if name not in files and name not in folders:  # a worker has deleted it
                files.pop(variant, None)
        details["variants"] = {variant: list(origin) for origin, variant in variants.items() if variant in files}
    first = {key: value for key, value in shards[0].items() if key != "untouched"}
    return first | {"files": dict(sorted(files.items())), "details": details}


def _above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _variant_name(node: int, name: str, shards: list[Json]) -> str:
    folder = f"node-{node}"
    while any(each in shard["files"] for shard in shards for each in (f"{folder}/{name}", *_above(f"{folder}/{name}"))):
        folder += "+"
    return f"{folder}/{name}"
