"""The commands for projects, and for what is in them."""

import shlex
from typing import Annotated

import typer

import paceline
from paceline.errors import PacelineError, first_few
from paceline.names import is_dataset_id
from paceline_cli.commands.client import show_dataset, show_job
from paceline_cli.display import AsJson, Json, print_json, print_table, say

ProjectName = Annotated[str, typer.Argument(metavar="PROJECT")]
UserName = Annotated[str, typer.Argument(metavar="USER")]
Source = Annotated[str, typer.Argument(metavar="ID", help="The id of a job or a sweep, or model:NAME@ALIAS.")]
WithInputs = Annotated[
    bool, typer.Option("--with-inputs", help="Also share the data, code and jobs that it was made from.")
]

projects = typer.Typer(help="Share jobs, sweeps, datasets and models with other users.")


@projects.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_projects(as_json)


@projects.command("list")
def list_projects(as_json: AsJson = False) -> None:
    """List your projects, with their members."""
    found = paceline.Client().projects()
    print_json(found) if as_json else _print_projects(found)


@projects.command()
def show(project: ProjectName, as_json: AsJson = False) -> None:
    """Show one project."""
    _show(paceline.Client().project(project), as_json)


@projects.command()
def create(project: ProjectName, as_json: AsJson = False) -> None:
    """Make a project. A job joins it with `project: NAME` in its spec."""
    _show(paceline.Client().create_project(project), as_json)


@projects.command()
def add(project: ProjectName, user: UserName, as_json: AsJson = False) -> None:
    """Make a user a member of your project."""
    _show(paceline.Client().add_member(project, user), as_json)


@projects.command()
def remove(project: ProjectName, user: UserName, as_json: AsJson = False) -> None:
    """Take a member out of your project, or leave one."""
    paceline.Client().remove_member(project, user)
    if as_json:
        print_json({"project": project, "user": user, "deleted": True})


@projects.command()
def delete(project: ProjectName, as_json: AsJson = False) -> None:
    """Remove your project. What was in it stays, and is private to its owner."""
    paceline.Client().delete_project(project)
    if as_json:
        print_json({"name": project, "deleted": True})


def _show(project: Json, as_json: bool) -> None:
    print_json(project) if as_json else _print_projects([project])


def _print_projects(found: list[Json]) -> None:
    print_table(("name", "owner", "members"), [(p["name"], p["owner"], ", ".join(p["members"])) for p in found])


def edit(
    target: Annotated[str, typer.Argument(metavar="ID", help="The id of a job, a sweep or a dataset.")],
    name: Annotated[str | None, typer.Option(help="A new name.")] = None,
    tags: Annotated[list[str] | None, typer.Option("--tag", help="Add a tag. Repeatable.")] = None,
    untags: Annotated[list[str] | None, typer.Option("--untag", help="Remove a tag. Repeatable.")] = None,
    project: Annotated[str | None, typer.Option(help="Move it to this project.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Take it out of its project.")] = False,
    with_inputs: WithInputs = False,
    as_json: AsJson = False,
) -> None:
    """Rename, tag or share a job or a sweep, or share a dataset."""
    if project and private:
        raise PacelineError("give --project or --private, and not both")
    if with_inputs and (not project or is_dataset_id(target)):
        raise PacelineError("--with-inputs goes with a job or a sweep, and --project")
    client, changes = paceline.Client(), Json(project=project) if project or private else {}
    if is_dataset_id(target):
        if name or tags or untags or not changes:
            raise PacelineError("of a dataset only the project can change; give --project or --private")
        show_dataset(client.change_dataset(target, project=project), as_json)
        return
    if tags or untags:
        changes["tags"] = [each for each in client.job(target)["tags"] + (tags or []) if each not in (untags or ())]
    show_job(client.change(target, **changes, **({} if name is None else {"name": name})), as_json)
    if project:
        offer_inputs(client, [target], project, with_inputs, f"paceline edit {target}")


def offer_inputs(client: "paceline.Client", ids: list[str], project: str, accepted: bool, command: str) -> None:
    """Share what these jobs read or, unless that is `accepted`, say that `command` can."""
    answer = client.share(project, ids, dry_run=not accepted)
    own, others = (
        first_few([f"{each['name']} ({each['id']})" for each in answer[key]], 10) for key in ("shared", "withheld")
    )
    if own and accepted:
        say(f"Also shared: {own}.")
    elif own:
        advice = f"To share these too: {command} --project {shlex.quote(project)} --with-inputs"
        say(f"The project's members cannot make it again without {own}. {advice}", style="yellow")
    if others:
        say(f"These are another user's or in another project, and stay there: {others}.", style="yellow")


def spec(job_id: Source, as_json: AsJson = False) -> None:
    """Print a spec as its author gave it, to be changed and submitted again."""
    import yaml

    given = paceline.Client().given_spec(job_id)
    print_json(given) if as_json else print(yaml.safe_dump(given, sort_keys=False, allow_unicode=True), end="")
