"""Shows a sweep in the terminal: a live table of its trials, and its winner."""

import json

import typer
from rich.live import Live
from rich.table import Table

import paceline
from paceline.states import AT_REST
from paceline_cli.display import Json, local_time, notes, plain, print_table, say, table_of

REFRESH_SECONDS = 1.0
LIVE_ROWS = 15
_ENDED = ("succeeded", "failed", "pruned", "cancelled")


def follow_sweep(client: "paceline.Client", sweep_id: str) -> Json:
    """Show the sweep until it ends or pauses, and return it. Where there is no terminal, each trial is a line."""
    told: set[int] = set()
    reason = None
    with Live(console=notes, transient=True, auto_refresh=False) as live:
        while True:
            sweep = client.wait(sweep_id, REFRESH_SECONDS)
            for trial in sweep["trials"]:
                if (
                    trial["state"] in _ENDED
                    and trial["number"] not in told
                    and (trial["error"] or not notes.is_terminal)
                ):
                    told.add(trial["number"])
                    result = trial["error"]["message"] if trial["error"] else _value(trial)
                    say(f"trial {trial['number']} {trial['state']}  {_settings(trial)}  {result}")
            if sweep["state"] in AT_REST:
                return sweep
            if notes.is_terminal:
                live.update(_live_table(sweep), refresh=True)
            elif sweep["reason"] and reason != (reason := sweep["reason"]):
                say(f"{sweep['state']}: {reason}")


def confirm_loss_of_winner(client: "paceline.Client", job_id: str) -> None:
    """Before a job is deleted, at a terminal."""
    if (sweep_id := client.job(job_id)["sweep"]) and client.sweep(sweep_id)["best_job"] == job_id:
        question = f"{job_id} is the winner of {sweep_id}, which will have no model to download. Delete it?"
        typer.confirm(question, abort=True, err=True)


def _live_table(sweep: Json) -> Table:
    running = [each for each in sweep["trials"] if each["state"] == "running"][: LIVE_ROWS // 2]
    best = [each for each in _best_first(sweep) if each not in running]
    table = table_of(*_rows(sweep, [*running, *best][:LIVE_ROWS]))
    table.caption, table.caption_justify = plain(sweep["reason"] or progress(sweep)), "left"
    return table


def _best_first(sweep: Json) -> list[Json]:
    sign = -1 if sweep["spec"]["sweep"]["mode"] == "max" else 1
    return sorted(
        sweep["trials"], key=lambda each: (each["value"] is None, -len(each["values"]), sign * (each["value"] or 0))
    )


def _rows(sweep: Json, trials: list[Json]) -> tuple[list[str], list[list[object]]]:
    options = sweep["spec"]["sweep"]
    short = [path.rpartition(".")[2] for path in options["parameters"]]
    names = short if len(set(short)) == len(short) and not any(map(str.isdigit, short)) else options["parameters"]
    header = ["trial", "state", options["metric"] or "value", *names]
    return header, [
        [each["number"], each["state"], _value(each), *map(_text, each["parameters"].values())] for each in trials
    ]


def _value(trial: Json) -> str:
    return plain(trial["value"]) + (
        f" ± {trial['spread']:.2g}" if trial["value"] is not None and trial["spread"] is not None else ""
    )


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _settings(trial: Json) -> str:
    return " ".join(f"{path}={_text(value)}" for path, value in trial["parameters"].items())


def progress(sweep: Json) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sweep["counts"].items())
    return f"{sweep['spec']['sweep']['trials']} trials" + (f": {counts}" if counts else "")


def say_result(sweep: Json) -> None:
    notes.print(table_of(*_rows(sweep, _best_first(sweep)[:LIVE_ROWS])))
    if sweep["error"]:
        say(f"Failed ({sweep['error']['kind']}): {sweep['error']['message']}", style="red")
    elif sweep["state"] == "succeeded":
        best = sweep["trials"][sweep["best_trial"]]
        say(
            f"Trial {best['number']} wins with {sweep['spec']['sweep']['metric']} {_value(best)}  {_settings(best)}",
            "green",
        )


def print_sweep(sweep: Json) -> None:
    gone = " (deleted)" if sweep["best_job"] in (sweep.get("deleted_jobs") or ()) else ""
    rows = {
        "id": sweep["id"],
        "name": sweep["name"],
        "owner": sweep["owner"],
        "state": ": ".join(filter(None, [sweep["state"], sweep["reason"]])),
        "error": sweep["error"] and f"{sweep['error']['kind']}: {sweep['error']['message']}",
        "progress": progress(sweep),
        "best": sweep["best_job"] and f"trial {sweep['best_trial']}, {sweep['best_job']}{gone}",
        "created": local_time(sweep["created_at"]),
    }
    print_table(None, [row for row in rows.items() if row[1]])
    print()
    print_table(*_rows(sweep, _best_first(sweep)))
