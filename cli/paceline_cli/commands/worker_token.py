"""The administrator's commands for the tokens with which workers join."""

from typing import Annotated

import typer

import paceline
from paceline_cli.display import AsJson, local_time, print_json, print_table, say

TokenName = Annotated[str, typer.Argument(metavar="NAME")]

worker_tokens = typer.Typer(help="Make, list and revoke the tokens with which workers join.")


@worker_tokens.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_tokens(as_json)


@worker_tokens.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens, and how many workers each has now."""
    found = paceline.Client().worker_tokens()
    rows = [
        (
            each["name"],
            "any" if each["projects"] is None else ", ".join(each["projects"]) or "none",
            each["workers"],
            local_time(each["created_at"]),
        )
        for each in found
    ]
    print_json(found) if as_json else print_table(("name", "projects", "workers", "created"), rows)


@worker_tokens.command()
def create(
    name: TokenName,
    project: Annotated[
        list[str] | None, typer.Option(help="Run only this project's jobs. May be repeated.", show_default="any job")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token, and print it."""
    made = paceline.Client().create_worker_token(name, project or [])
    say("Give this to `paceline worker` or `paceline pool` as PACELINE_WORKER_TOKEN. It will not be shown again.")
    print_json(made) if as_json else print(made["token"])


@worker_tokens.command("delete", hidden=True)
@worker_tokens.command()
def revoke(name: TokenName, as_json: AsJson = False) -> None:
    """Cut a token's workers off at once. Their jobs move to other workers."""
    paceline.Client().revoke_worker_token(name)
    print_json({"name": name, "revoked": True}) if as_json else say("Revoked.")
