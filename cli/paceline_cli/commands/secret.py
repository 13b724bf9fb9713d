"""The commands for a user's secrets."""

import getpass
import sys
from typing import Annotated

import typer

import paceline
from paceline_cli.display import AsJson, local_time, print_json, print_table, say

SecretName = Annotated[str, typer.Argument(metavar="NAME", help="The variable that a job finds it in.")]

secrets = typer.Typer(help="Set, list and delete your secrets.")


def read_secret(prompt: str) -> str:
    typed = sys.stdin.isatty()
    return getpass.getpass(f"{prompt}: ") if typed else sys.stdin.read().removesuffix("\n").removesuffix("\r")


@secrets.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_secrets(as_json)


@secrets.command("list")
def list_secrets(as_json: AsJson = False) -> None:
    """List the names of your secrets."""
    found = paceline.Client().secrets()
    rows = [(each["name"], local_time(each["updated_at"])) for each in found]
    print_json(found) if as_json else print_table(("name", "set"), rows)


@secrets.command("set")
def set_secret(name: SecretName, as_json: AsJson = False) -> None:
    """Store a secret. Its value is read from stdin, without the closing newline."""
    secret = paceline.Client().set_secret(name, read_secret(name))
    print_json(secret) if as_json else say(f"Stored. A job gets it with `secrets: [{name}]`, or `--secret {name}`.")


@secrets.command("delete")
def delete_secret(name: SecretName, as_json: AsJson = False) -> None:
    """Remove a secret."""
    paceline.Client().delete_secret(name)
    if as_json:
        print_json({"name": name, "deleted": True})
