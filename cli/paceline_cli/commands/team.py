"""The commands for users and workers. All but `whoami`, `workers` and `pools` are the administrator's."""

import time
from typing import Annotated

import typer

import paceline
from paceline_cli.display import AsJson, Json, byte_size, local_time, plain, print_json, print_table, say

UserName = Annotated[str, typer.Argument(metavar="NAME")]
WorkerName = Annotated[str, typer.Argument(metavar="WORKER", help="Its name or id.")]
Devices = Annotated[str | None, typer.Option(metavar="N", help="Devices held at once, or none.")]
QueuedJobs = Annotated[str | None, typer.Option(metavar="N", help="Jobs in the queue, or none.")]
StoredBytes = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Uploads and checkpoints: such as 50GB, or none.")
]
Priority = Annotated[str | None, typer.Option(metavar="N", help="The highest that a job may have; none is 0.")]

users = typer.Typer(help="Make, list, limit and disable users.")


@users.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_users(as_json)


@users.command("list")
def list_users(as_json: AsJson = False) -> None:
    """List users, with what each uses and may use."""
    found = paceline.Client().users()
    print_json(found) if as_json else _print_users(found)


@users.command()
def create(
    name: UserName,
    devices: Devices = None,
    queued_jobs: QueuedJobs = None,
    stored_bytes: StoredBytes = None,
    priority: Priority = None,
    as_json: AsJson = False,
) -> None:
    """Make a user, and print its token."""
    _show_token(paceline.Client().create_user(name, **_limits(devices, queued_jobs, stored_bytes, priority)), as_json)


@users.command()
def limit(
    name: UserName,
    devices: Devices = None,
    queued_jobs: QueuedJobs = None,
    stored_bytes: StoredBytes = None,
    priority: Priority = None,
    as_json: AsJson = False,
) -> None:
    """Change a user's limits. Those that are not named stay."""
    _show_user(paceline.Client().change_user(name, **_limits(devices, queued_jobs, stored_bytes, priority)), as_json)


@users.command()
def disable(name: UserName, as_json: AsJson = False) -> None:
    """Refuse a user's token, and start no more of its jobs. Its data stays."""
    _show_user(paceline.Client().change_user(name, disabled=True), as_json)


@users.command()
def enable(name: UserName, as_json: AsJson = False) -> None:
    """Let a disabled user in again, with the same token."""
    _show_user(paceline.Client().change_user(name, disabled=False), as_json)


@users.command()
def token(name: UserName, as_json: AsJson = False) -> None:
    """Replace a user's token, and print the new one."""
    _show_token(paceline.Client().replace_token(name), as_json)


def whoami(as_json: AsJson = False) -> None:
    """Show whose token this is, with what that user uses and may use."""
    _show_user(paceline.Client().me(), as_json)


def _limits(*values: str | None) -> Json:
    given = zip(("devices", "queued_jobs", "stored_bytes", "priority"), values, strict=True)
    return {name: None if value.lower() == "none" else value for name, value in given if value is not None}


def _show_token(user: Json, as_json: bool) -> None:
    say(f"Give this to {user['name']}, for PACELINE_TOKEN and the dashboard. It will not be shown again.")
    print_json(user) if as_json else print(user["token"])


def _show_user(user: Json, as_json: bool) -> None:
    print_json(user) if as_json else _print_users([user])


def _print_users(found: list[Json]) -> None:
    def used(user: Json, name: str) -> str:
        amounts = [each for each in (user["usage"][name], user["limits"][name]) if each is not None]
        return " of ".join(map(byte_size if name == "stored_bytes" else str, amounts))

    rows = [
        (
            user["name"],
            "disabled" if user["disabled"] else "active",
            *(used(user, name) for name in ("devices", "queued_jobs", "stored_bytes")),
            "any" if user["admin"] else user["limits"]["priority"] or 0,
        )
        for user in found
    ]
    print_table(("name", "state", "devices", "queued jobs", "stored", "highest priority"), rows)


def workers(
    lost: Annotated[bool, typer.Option("--lost", help="Also those that were lost in the last day.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the workers, what runs on them, and any device that is out of service."""
    found = paceline.Client().workers(include_lost=lost)
    print_json(found) if as_json else _print_workers(found)


def pools(as_json: AsJson = False) -> None:
    """List the pools that start workers, what they have and wait for, and why any of them fails."""
    found = paceline.Client().pools()
    if as_json:
        return print_json(found)
    rows = [
        (
            p["name"],
            p["backend"],
            f"silent since {local_time(p['seen_at'])}" if p["state"] == "silent" else p["state"],
            f"{p['workers']} of {p['max_workers']}",
            p["pending"],
            p["devices"],
            _labels(p),
        )
        for p in found
    ]
    print_table(("name", "backend", "state", "workers", "pending", "devices each", "labels"), rows)
    for pool in (each for each in found if each["state"] != "silent"):
        notes = [f"{each['id']} is {each['state']} ({each['detail']})" for each in pool["pilots"] if each["detail"]]
        for line in (*notes, *(pool["fault"] or "").splitlines()):
            print(plain(f"{pool['name']}: {line}"))


def _labels(described: Json) -> str:
    return ", ".join(f"{name}={value}" for name, value in described.get("labels", {}).items())


def drain(worker: WorkerName, as_json: AsJson = False) -> None:
    """Move a worker's jobs away and give it no more. Waits until its devices are free."""
    client = paceline.Client()
    found = client.drain(worker)
    if found["jobs"]:
        say(f"Waiting for checkpoints of {', '.join(job['job_id'] for job in found['jobs'])}.")
    while found["jobs"] and found["draining"]:
        time.sleep(0.25)
        found = next((each for each in client.workers() if each["id"] == found["id"]), found | {"jobs": []})
    print_json(found) if as_json else _print_workers([found])


def undrain(worker: WorkerName, as_json: AsJson = False) -> None:
    """Give a drained worker jobs again."""
    found = paceline.Client().undrain(worker)
    print_json(found) if as_json else _print_workers([found])


def _print_workers(found: list[Json]) -> None:
    def state(worker: Json) -> str:
        usable = worker["devices"] - len(worker.get("faulty_devices", ()))
        if worker.get("state") == "lost":
            return f"lost at {local_time(worker['last_seen'])}"
        if worker["draining"]:
            return "drained" if worker["free_devices"] == usable and not worker["jobs"] else "draining"
        return "ready" if usable else "out of service"

    rows = [
        (
            w["name"],
            state(w),
            f"{w['devices']} {w['accelerator']}",
            None if w.get("state") == "lost" else w["free_devices"],
            _labels(w),
            " ".join(j["job_id"] for j in w["jobs"]),
        )
        for w in found
    ]
    print_table(("name", "state", "devices", "free", "labels", "jobs"), rows)
    for worker in found:
        for index, why in worker.get("faulty_devices", {}).items():
            print(plain(f"{worker['name']}: {worker['accelerator']} device {index} is out of service. {why}"))
