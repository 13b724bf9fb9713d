"""`paceline backup`: copies that agree with each other, taken while jobs run."""

import shutil
import sqlite3
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import paceline
from paceline.errors import PacelineError
from paceline.home import DATABASE, UNFINISHED, Home
from paceline.periodic import Periodic
from paceline_cli.display import say

HOLD_SECONDS = 900
"""If this command dies, or cannot reach the service for so long, objects are deleted again."""


def backup(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="What makes the copies.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for the backup of an embedded service.")] = None,
) -> None:
    """Back up an embedded service, or run your own command while the service deletes no stored object."""
    from paceline.settings import Settings
    from paceline_control.store.accounts.cipher import STORED_KEYS

    if bool(command) == bool(out):
        raise PacelineError("give --out FOLDER for an embedded service, or a command after --")
    settings = Settings.load()
    if out and (settings.database_url or settings.storage_url or not (settings.home / DATABASE).exists()):
        raise PacelineError(f"--out needs a database and objects in {settings.home}; give a command after -- instead")
    if out and out.resolve().is_relative_to(settings.home.resolve()):
        raise PacelineError(f"--out must be outside {settings.home}")
    with _holding() if command or Home(settings.home).service_url() else nullcontext():
        if out:
            _copy_home(settings.home, out, left_out=STORED_KEYS)
            say(f"To restore it, run `paceline up --home` on a copy of {out}.")
            for key in (Home(settings.home).key_file, settings.home / "objects" / STORED_KEYS / "secrets.key"):
                if key.exists():
                    say(f"It lacks the key for secrets. To restore those too, keep a copy of {key} elsewhere.")
        elif status := subprocess.call(command or []):
            raise typer.Exit(status)


@contextmanager
def _holding() -> Iterator[None]:
    with paceline.Client() as client:
        hold = partial(client.hold_for_backup, uuid.uuid4().hex)
        hold(HOLD_SECONDS)
        try:
            with Periodic("hold on objects", partial(hold, HOLD_SECONDS), HOLD_SECONDS / 15):
                yield
        finally:
            with suppress(PacelineError):  # it lapses
                hold(0)


def _copy_home(home: Path, out: Path, left_out: str) -> None:
    """The database gets its name last, so that a backup that is stopped half way cannot be taken for a whole one."""
    out.mkdir(mode=0o700, parents=True)
    (draft := out / UNFINISHED).touch(mode=0o600)
    with closing(sqlite3.connect(home / DATABASE)) as live, closing(sqlite3.connect(draft)) as copy:
        live.backup(copy)
        tables = {name for (name,) in copy.execute("SELECT name FROM sqlite_master")}  # it may not be upgraded yet
        with copy:
            for table in tables & {"backups", "fingerprints"}:  # what holds only for the original
                copy.execute(f"DELETE FROM {table}")
            copy.execute("UPDATE attempts SET rendezvous = NULL")  # it has the token of a running job's processes
        copy.execute("VACUUM")  # or free pages would still have it
    _copy_if_there(home / "worker.name", out / "worker.name")
    if (objects := home / "objects").exists():
        shutil.copytree(
            objects,
            out / "objects",
            ignore=lambda folder, _: [left_out] if Path(folder) == objects else [],
            copy_function=_copy_if_there,
        )
    draft.rename(out / DATABASE)


def _copy_if_there(source: str | Path, target: str | Path) -> None:
    with suppress(FileNotFoundError):  # an object that was being written has been renamed, and is in no row yet
        shutil.copy2(source, target)
