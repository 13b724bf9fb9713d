"""The list of commands, and how their errors are shown.

So that `--help` is quick, each command imports the client, the spec and the settings only when it runs.
"""

import sys
from importlib.util import find_spec
from typing import Annotated, Any

import typer

from paceline import __version__
from paceline.errors import PacelineError
from paceline_cli.commands import client, inside, model, project, registry, server, team
from paceline_cli.commands.backup import backup
from paceline_cli.commands.channel import channels
from paceline_cli.commands.doctor import doctor
from paceline_cli.commands.pool import pool
from paceline_cli.commands.predictions import predictions
from paceline_cli.commands.run import run
from paceline_cli.commands.secret import secrets
from paceline_cli.commands.system import system
from paceline_cli.commands.usage import usage
from paceline_cli.commands.worker_token import worker_tokens
from paceline_cli.display import say

COMMANDS: dict[str, list[Any]] = {
    "Train": [
        run,
        client.submit,
        client.check,
        client.upload,
        client.register,
        client.pause,
        client.resume,
        client.cancel,
        project.edit,
        client.delete,
    ],
    "Look": [
        client.jobs,
        client.sweeps,
        client.status,
        project.spec,
        client.watch,
        client.metrics,
        system,
        client.events,
        client.logs,
        client.datasets,
        registry.lineage,
    ],
    "Look inside a running job": [inside.stack, inside.exec, inside.forward],
    "Take the model home": [client.download, client.artifacts, predictions, model.predict, model.sample, model.export],
    "Share the machines": [team.whoami, usage, team.workers, team.pools, team.drain, team.undrain],
    "Serve": [server.up, server.migrate, server.api, server.worker, doctor, backup],
}

# Typer's own tracebacks can show local variables, and with them a token.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(registry.models, name="models", rich_help_panel="Take the model home")
app.add_typer(team.users, name="users", rich_help_panel="Share the machines")
app.add_typer(worker_tokens, name="worker-tokens", rich_help_panel="Share the machines")
app.add_typer(project.projects, name="projects", rich_help_panel="Share the machines")
app.add_typer(channels, name="channels", rich_help_panel="Share the machines")
app.add_typer(pool, name="pool", rich_help_panel="Serve")
app.add_typer(secrets, name="secrets", rich_help_panel="Train")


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
    except ModuleNotFoundError as error:
        if find_spec("paceline_worker"):
            raise
        remedy = "Install the whole of Paceline for that, or set PACELINE_URL and PACELINE_TOKEN to use a service."
        say(f"error: this needs {error.name}, and only Paceline's client is installed. {remedy}", style="red")
        sys.exit(1)
