"""The list of commands, and how their errors are shown."""

import sys
from typing import Annotated, Any

import typer

from paceline import __version__
from paceline.errors import PacelineError
from paceline_cli import client_commands as client
from paceline_cli import model_commands as model
from paceline_cli import server_commands as server
from paceline_cli import team_commands as team
from paceline_cli.display import say
from paceline_cli.run_command import run

COMMANDS: dict[str, list[Any]] = {
    "Train": [
        run,
        client.submit,
        client.upload,
        client.register,
        client.pause,
        client.resume,
        client.cancel,
        client.delete,
    ],
    "Look": [client.jobs, client.status, client.watch, client.metrics, client.events, client.logs, client.datasets],
    "Take the model home": [client.download, client.artifacts, model.predict, model.sample, model.export],
    "Share the machines": [team.whoami, team.workers, team.drain, team.undrain],
    "Serve": [server.up, server.migrate, server.api, server.worker, server.doctor],
}

# Typer's own tracebacks can show local variables, and with them a token.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(team.users, name="users", rich_help_panel="Share the machines")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _paceline(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train models on your own machines. Whatever happens to them, you get the same model."""


def main() -> None:
    try:
        app(prog_name="paceline")
    except (PacelineError, OSError) as error:
        say(f"error: {error}", style="red")
        sys.exit(1)
