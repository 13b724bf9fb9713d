"""The commands for the channels that notifications go to. All but the list are the administrator's."""

from typing import Annotated

import typer

import paceline
from paceline_cli.commands.secret import read_secret
from paceline_cli.display import AsJson, Json, print_json, print_table, say

ChannelName = Annotated[str, typer.Argument(metavar="NAME", help="What specs call it in `notify`.")]
Url = Annotated[str | None, typer.Argument(help="An Apprise URL.", show_default="read from stdin")]

channels = typer.Typer(help="List, make, change and test the channels for notifications.")


@channels.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_channels(as_json)


@channels.command("list")
def list_channels(as_json: AsJson = False) -> None:
    """List the channels. The administrator also sees what waits for each, and why."""
    found = paceline.Client().channels()
    header = ["name", *(["url", "waiting", "error"] if found and "url" in found[0] else [])]
    print_json(found) if as_json else print_table(header, [[each[key] for key in header] for each in found])


@channels.command("create")
def create_channel(name: ChannelName, url: Url = None, as_json: AsJson = False) -> None:
    """Make a channel, unless its name is taken."""
    _show_stored(paceline.Client().create_channel(name, url or read_secret("URL")), as_json)


@channels.command("set")
def set_channel(name: ChannelName, url: Url = None, as_json: AsJson = False) -> None:
    """Make a channel, or give it another URL."""
    _show_stored(paceline.Client().set_channel(name, url or read_secret("URL")), as_json)


def _show_stored(channel: Json, as_json: bool) -> None:
    print_json(channel) if as_json else say(f"Stored. A job tells it with `notify: {channel['name']}` in its spec.")


@channels.command("test")
def try_channel(name: ChannelName, as_json: AsJson = False) -> None:
    """Send a message to a channel now."""
    paceline.Client().test_channel(name)
    print_json({"name": name, "delivered": True}) if as_json else say("Delivered.")


@channels.command("delete")
def delete_channel(name: ChannelName, as_json: AsJson = False) -> None:
    """Remove a channel."""
    paceline.Client().delete_channel(name)
    if as_json:
        print_json({"name": name, "deleted": True})
