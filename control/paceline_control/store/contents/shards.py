"""Checkpoints that are the union of a folder on each of a job's workers. One is listed when all parts are stored."""

from collections.abc import Iterator

from sqlalchemy import select, text
from sqlalchemy.orm import Session

from paceline.formats.checkpoint import is_mere_log
from paceline_control.store.contents import checkpoints, garbage
from paceline_control.store.models import CheckpointPart, Job, Json

MANY_FILES = 5000
"""To list so many can take seconds between two statements, which PostgreSQL would take for a frozen client."""


def add(session: Session, job: Job, node: int, serial: int, fields: Json) -> Json | None:
    """Returns the fields of the checkpoint that this part completes, unless its files are those of the latest.

    Its details say whether it has `only_logs`, and whether it has anything `new` but logs, by its bytes.
    """
    if len(fields["files"]) > MANY_FILES and session.get_bind().dialect.name == "postgresql":
        session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 60000"))
    earlier = session.scalars(select(CheckpointPart).where(CheckpointPart.job_id == job.id)).all()
    session.add(new := CheckpointPart(job_id=job.id, serial=serial, node=node, fields=fields))
    parts = sorted([*earlier, new], key=lambda part: part.node)
    if len(same := [part.fields for part in parts if part.serial == serial]) < len(job.workers):
        return None
    # Each worker's latest part stays, as its next one refers to those files.
    for older in (part for part in parts if part.serial < serial):
        garbage.discard_files(session, older.fields["prefix"], older.fields["files"], [each["files"] for each in same])
        session.delete(older)
    whole, listed = _union(same), checkpoints.of_job(session, job.id)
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


def _union(parts: list[Json]) -> Json:
    """Every worker began with the same files. What any has changed or deleted counts.

    Where a worker's file differs from an earlier worker's, it is kept too, as a variant: under `node-N/`.
    """
    everywhere = set.intersection(*(set(part["files"]) for part in parts))
    files = {name: file for name, file in parts[0]["files"].items() if name in everywhere}
    details: Json = {}
    for part in reversed(parts):
        for key, value in part["details"].items():
            details[key] = details.get(key, {}) | value if isinstance(value, dict) else value
    variants = {tuple(origin): name for name, origin in details.get("variants", {}).items()}
    taken: set[str] = set()
    folders = {folder for part in parts for name in part["files"] for folder in _above(name)} if parts[1:] else set()
    for node, part in enumerate(parts):
        untouched = set(part["untouched"])
        for name, file in ((name, file) for name, file in part["files"].items() if name not in untouched):
            variant = variants.get((node, name))
            if name in files and files[name]["sha256"] == file["sha256"]:
                files.pop(variant, None)
            else:
                stored = name
                if variant or name in taken or name in folders:
                    stored = variants[node, name] = variant or _variant_name(node, name, parts)
                files[stored] = file
                if stamp := part["details"].get("files", {}).get(name):
                    details["files"][stored] = stamp
            taken.add(name)
    if variants:
        for (_, name), variant in variants.items():
            if name not in files and name not in folders:  # a worker has deleted it
                files.pop(variant, None)
        details["variants"] = {variant: list(origin) for origin, variant in variants.items() if variant in files}
    first = {key: value for key, value in parts[0].items() if key != "untouched"}
    return first | {"files": dict(sorted(files.items())), "details": details}


def _above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _variant_name(node: int, name: str, parts: list[Json]) -> str:
    folder = f"node-{node}"
    while any(each in part["files"] for part in parts for each in (f"{folder}/{name}", *_above(f"{folder}/{name}"))):
        folder += "+"
    return f"{folder}/{name}"
