"""The commands for named models, and for what a job or a model was made from."""

from collections.abc import Iterator
from typing import Annotated

import typer

import paceline
from paceline.errors import PacelineError
from paceline.names import is_model_reference
from paceline_cli import display
from paceline_cli.commands.client import InProject
from paceline_cli.commands.project import Source, WithInputs, offer_inputs
from paceline_cli.display import AsJson, Json, local_time, print_json, print_table, say

ModelName = Annotated[str, typer.Argument(metavar="NAME")]
AliasName = Annotated[str, typer.Argument(metavar="ALIAS", help="Such as production.")]

_MAIN_SCORES = ("/accuracy", "/rmse", "/return", "/loss")

models = typer.Typer(help="Name models, and keep their versions. Use one as model:NAME@ALIAS or model:NAME@3.")


@models.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, project: InProject = None, as_json: AsJson = False) -> None:
    if not context.invoked_subcommand:
        list_models(project, as_json)


@models.command("list")
def list_models(project: InProject = None, as_json: AsJson = False) -> None:
    """List the models that you may see, with their aliases."""
    found = paceline.Client().models(project=project)
    print_json(found) if as_json else _print_models(found)


@models.command()
def show(name: ModelName, as_json: AsJson = False) -> None:
    """Show a model's versions."""
    client = paceline.Client()
    versions = client.versions(name)
    print_json(client.model(name) | {"versions": versions}) if as_json else _print_versions(versions)


@models.command()
def add(
    name: ModelName,
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or a sweep's for its winner.")],
    checkpoint: Annotated[str, typer.Option(help="best, latest or a checkpoint's id.")] = "best",
    note: Annotated[str | None, typer.Option(help="What is new in it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a job's checkpoint a model's next version. Nothing that it was made from can then be deleted."""
    client = paceline.Client()
    version = client.add_version(name, job_id, checkpoint, note=note)
    print_json(version) if as_json else _print_versions([version])
    if project := client.model(name)["project"]:
        offer_inputs(client, [version["job"]], project, False, f"paceline models share {name}")


@models.command()
def alias(
    name: ModelName,
    alias: AliasName,
    version: Annotated[str, typer.Argument(metavar="VERSION", help="Its number, another alias, or latest.")],
    as_json: AsJson = False,
) -> None:
    """Make an alias stand for a version. Jobs that have been submitted keep the version that they got."""
    found = paceline.Client().set_alias(name, alias, version)
    print_json(found) if as_json else _print_versions([found])


@models.command()
def unalias(name: ModelName, alias: AliasName, as_json: AsJson = False) -> None:
    """Remove an alias. Its history stays."""
    paceline.Client().remove_alias(name, alias)
    if as_json:
        print_json({"model": name, "alias": alias, "deleted": True})


@models.command()
def history(
    name: ModelName,
    alias: Annotated[str | None, typer.Argument(metavar="[ALIAS]", show_default="all")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who moved a model's aliases, and when."""
    moves = paceline.Client().alias_history(name, alias)
    rows = [(local_time(m["time"]), m["alias"], m["previous"], m["version"] or "removed", m["user"]) for m in moves]
    print_json(moves) if as_json else print_table(("time", "alias", "from", "to", "by"), rows)


@models.command()
def share(
    name: ModelName,
    project: Annotated[str | None, typer.Option(help="Move it to this project.")] = None,
    private: Annotated[bool, typer.Option("--private", help="Take it out of its project.")] = False,
    with_inputs: WithInputs = False,
    as_json: AsJson = False,
) -> None:
    """Share a model in a project, or make it private."""
    if bool(project) == private:
        raise PacelineError("give either --project or --private")
    client = paceline.Client()
    if (model := client.model(name))["project"] != project:
        model = client.change_model(name, project=project)
    print_json(model) if as_json else _print_models([model])
    if project:
        jobs = [each["job"] for each in client.versions(name) if each["job"]]
        offer_inputs(client, jobs, project, with_inputs, f"paceline models share {name}")


@models.command()
def delete(
    name: ModelName,
    version: Annotated[int | None, typer.Argument(metavar="[VERSION]", help="Its number.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="The whole model, with its versions and its history.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove a version, or a whole model, that has no alias. Its jobs stay, and may then be deleted."""
    if (version is None) != whole:
        raise PacelineError("give either a version's number or --all")
    client = paceline.Client()
    client.delete_model(name) if version is None else client.delete_version(name, version)
    if as_json:
        print_json({"model": name, "version": version, "deleted": True})


def _print_models(found: list[Json]) -> None:
    rows = [
        (
            each["name"],
            ", ".join(f"{alias}={version}" for alias, version in each["aliases"].items()),
            *map(each.get, ("last_version", "owner", "project")),
            local_time(each["updated_at"]),
        )
        for each in found
    ]
    print_table(("name", "aliases", "last version", "owner", "project", "changed"), rows)


def _main_scores(values: Json) -> str:
    """A row has room for two."""
    names = sorted(values, key=lambda name: (not name.startswith("val/"), not name.endswith(_MAIN_SCORES)))
    return display.scores({name: values[name] for name in names[:2]})


def _print_versions(versions: list[Json]) -> None:
    rows = [
        (
            each["version"],
            ", ".join(each["aliases"]),
            each["job"] or "not shared",
            each["step"],
            _main_scores(each["metrics"] or {}),
            each["user"],
            local_time(each["created_at"]),
            each["note"],
        )
        for each in versions
    ]
    print_table(("version", "aliases", "job", "step", "scores", "by", "added", "note"), rows)


def lineage(
    target: Source,
    as_json: AsJson = False,
) -> None:
    """Show the jobs, data, code, base model and image that made a job or a model, and what was made from it."""
    client = paceline.Client()
    found = client.lineage(target)
    if as_json:
        print_json(found)
        return
    if is_model_reference(target):
        print(f"{target} is a checkpoint of {found['job']}.")
    if rows := list(_ancestors(client, found)):
        print_table(("made from", "id", "name", "sha256"), rows)
    children = [(each["id"], each["name"], each["state"], ", ".join(each["fields"])) for each in found["children"]]
    children += [
        (f"model:{each['model']}@{each['version']}", ", ".join(each["aliases"]), "", "") for each in found["models"]
    ]
    if children:
        print()
        print_table(("made from it", "name", "state", "as"), children)
    if more := found["child_count"] - len(found["children"]):
        say(f"And {more:,} earlier jobs.")


def _ancestors(client: "paceline.Client", found: Json) -> Iterator[tuple[str, ...]]:
    """Each parent, and indented below a job its own. A job that is met again is not gone into again."""
    waiting, seen = [(each, 0) for each in reversed(found["parents"])], set()
    while waiting:
        parent, depth = waiting.pop()
        field = "· " * min(depth, 10) + parent["field"] + " (replaced)" * parent["replaced"]
        name = parent["name"] if parent["available"] else "(deleted, or not shared with you)"
        yield field, parent["id"], name, (parent["sha256"] or "")[:12]
        if parent["kind"] == "job" and parent["available"] and parent["checkpoint"] and parent["id"] not in seen:
            seen.add(parent["id"])
            waiting += [(each, depth + 1) for each in reversed(client.lineage(parent["id"])["parents"])]
