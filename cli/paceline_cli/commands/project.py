"""The commands for projects, and for what is in them."""

from typing import Annotated

import typer

import paceline
from paceline.errors import PacelineError
from paceline_cli.commands.client import JobId, show_dataset, show_job
from paceline_cli.display import AsJson, Json, print_json, print_table

ProjectName = Annotated[str, typer.Argument(metavar="PROJECT")]
UserName = Annotated[str, typer.Argument(metavar="USER")]

projects = typer.Typer(help="Share jobs, sweeps and datasets with other users.")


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
    as_json: AsJson = False,
) -> None:
    """Rename, tag or share a job or a sweep, or share a dataset."""
    if project and private:
        raise PacelineError("give --project or --private, and not both")
    client, changes = paceline.Client(), Json(project=project) if project or private else {}
    if target.startswith("ds-"):
        if name or tags or untags or not changes:
            raise PacelineError("of a dataset only the project can change; give --project or --private")
        show_dataset(client.change_dataset(target, project=project), as_json)
        return
    if tags or untags:
        changes["tags"] = [each for each in client.job(target)["tags"] + (tags or []) if each not in (untags or ())]
    show_job(client.change(target, **changes, **({} if name is None else {"name": name})), as_json)


def spec(job_id: JobId, as_json: AsJson = False) -> None:
    """Print a spec as its author gave it, to be changed and submitted again."""
    import yaml

    given = paceline.Client().given_spec(job_id)
    print_json(given) if as_json else print(yaml.safe_dump(given, sort_keys=False, allow_unicode=True), end="")
