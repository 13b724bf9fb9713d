"""The public names of the installed Paceline, as lines of text that can be compared between releases.

Nothing here knows an internal name, so it describes every release alike.
"""

import ast
import importlib
import inspect
import re
import textwrap
from enum import EnumType
from importlib.metadata import entry_points
from typing import Literal, get_args, get_origin, get_type_hints
from unittest import mock

import typer
from pydantic_settings import BaseSettings

FIGURES = ("Confusion", "Curves", "Figure", "Grid", "Mistake", "Mistakes", "Predictions", "RateSurvey")
MESSAGES = ("Alive", "CheckpointReport", "Ended", "EventReport", "MetricsReport", "ProgressReport", "Started")
IN_THE_MANUAL = {
    "paceline": ["Client", "__version__"],
    "paceline.client": ["ApiError", "Client", "UnreachableError"],
    "paceline.formats.checkpoint": ["list_files"],
    "paceline.formats.figures": [*FIGURES, "RoutePlan", "Routes", "Scatter"],
    "paceline.job": ["output", "report", "save", "should_save", "should_stop"],
    "paceline.spec": ["BestSpec", "KindSpec", "WorkloadSpec"],
    "paceline.spec.fields": ["Count"],
    "paceline_trainers": ["Batch", "Family", "Losses", "Model", "Part", "Run", "Trainer", "export", "load", "train"],
    "paceline_worker.messages": list(MESSAGES),
    "paceline_worker.processes": ["ForkedRanks"],
    "paceline_worker.workload": ["Workload"],
}
"""The two callbacks are left out, as their libraries are slow to import. Their own tests import them by name."""
MEMBERS = {
    "Batch": "__getattr__",
    "CheckpointReport": "files folder metrics step",
    "Ended": "outcome",
    "ForkedRanks": "function",
    "KindSpec": "family fill kind labels metric_names part_names unsupervised",
    "Losses": "",
    "MetricsReport": "epoch step values",
    "Model": "classes inputs predict predict_dataset predict_proba report sample solve threshold",
    "Part": "",
    "ProgressReport": "step total_steps",
    "Run": "alive deal device draw event map pool step total_steps update update_jointly",
    "Started": "progress",
    "Workload": "ask_to_stop kill messages start",
}
"""The members that the manual shows, of classes that also have internal ones with everyday names."""
MADE_BY_PACELINE = ("ApiError", "Batch", "ForkedRanks", "Model", "Run", "UnreachableError")
"""Users get these or subclass them, and never call their constructors."""

NEEDS = " needs "
"""`A needs B` says that a caller must give B. Such a line may go; every other line must stay."""
_OBJECT = " may be of type object"


def broken(released, current):
    """What a program that was written against the lines `released` can no longer rely on."""
    released, current = set(released), set(current)
    gone = [f"gone: {line}" for line in released - current if NEEDS not in line]
    # Where an object is new beside a string, say, what it needs is no demand on those who send the string.
    known = released - {line.removesuffix(_OBJECT) for line in current - released if line.endswith(_OBJECT)}
    demands = [f"new: {line}" for line in current - released if NEEDS in line and line.split(NEEDS)[0] in known]
    return sorted(gone + demands)


def _default(path, value):
    if value is None or type(value) in (bool, int, float, str):
        yield f"{path} defaults to {value!r}"


def python_names():
    for module, names in IN_THE_MANUAL.items():
        for name in names:
            if hasattr(importlib.import_module(module), name):
                yield from object_names(f"{module}.{name}", getattr(importlib.import_module(module), name))


def object_names(path, value):
    yield path
    if inspect.isclass(value):
        yield from _class_names(path, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from _arguments(path, value)


def _class_names(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.split(".")[0] not in _FOREIGN]
    yield from (f"{path} is a {base.__name__}" for base in cls.__mro__ if base.__module__ == "builtins")
    yield from (f"{path}{NEEDS}the method {name}" for name in getattr(cls, "__abstractmethods__", ()))
    if hasattr(cls, "model_fields"):
        yield from (f"{path}{NEEDS}{name}" for name, field in cls.model_fields.items() if field.is_required())
    elif any("__init__" in vars(base) for base in own):
        yield from (line for line in _arguments(path, cls) if NEEDS not in line or cls.__name__ not in MADE_BY_PACELINE)
    for name in {name for base in own for name in _members(base)}:
        if not name.startswith(("_", "model_")) or name in ("__enter__", "__exit__", "__len__", "__getattr__"):
            member = getattr(cls, name, None)
            yield from [f"{path}.{name}"] if inspect.isclass(member) else object_names(f"{path}.{name}", member)


_FOREIGN = ("abc", "builtins", "collections", "enum", "pydantic", "torch", "typing")


def _members(cls):
    """Its methods and fields, and the attributes that its methods assign to `self`."""
    yield from vars(cls)
    yield from inspect.get_annotations(cls)
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _arguments(path, function):
    for position, (name, each) in enumerate(inspect.signature(function).parameters.items()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes any {each.kind.description} arguments"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path} takes {name} in place {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{path} takes {name} by name"
        yield from [f"{path}{NEEDS}{name}"] if each.default is each.empty else _default(f"{path}({name})", each.default)


def _command_line():
    (script,) = entry_points(group="console_scripts", name="paceline")
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        script.load()()
    return typer.main.get_command(call.call_args.args[0])


def _choices(hint):
    if isinstance(hint, EnumType):
        return [each.value for each in hint]
    return (
        get_args(hint) if get_origin(hint) is Literal else [word for each in get_args(hint) for word in _choices(each)]
    )


def command_names(command=None, path="paceline"):
    command = command or _command_line()
    yield f"$ {path}"
    hints = get_type_hints(command.callback) if command.callback else {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        words = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
        if each.required:
            yield f"$ {path}{NEEDS}{words[0]}"
        for name in (f"$ {path} {word}" for word in words):
            yield f"{name}, {'a flag' if getattr(each, 'is_flag', False) else 'a value'}"
            yield from [f"{name} may repeat"] if each.nargs < 0 or each.multiple else []
            yield from (f"{name} may be {choice}" for choice in _choices(hints.get(each.name)))
            yield from [] if each.required else _default(name, each.default)
    for name, below in getattr(command, "commands", {}).items():
        yield from command_names(below, f"{path} {name}")


def setting_names():
    _command_line()
    yield "the environment"
    for settings in BaseSettings.__subclasses__():
        for name, field in settings.model_fields.items() if settings.__module__.startswith("paceline") else ():
            yield (variable := f"{settings.model_config['env_prefix']}{name}".upper())
            yield from [f"the environment{NEEDS}{variable}"] if field.is_required() else []
            yield from _default(variable, field.default)


def installed_names():
    return sorted({*python_names(), *command_names(), *setting_names()})


def documented_names(checkout):
    """Those of the installed names that the manual in `checkout` shows. Only they are promised to later releases."""
    pages = "\n".join(path.read_text() for path in [checkout / "README.md", *checkout.glob("docs/*.md")])
    code = re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL) + [
        p.read_text() for p in checkout.glob("examples/**/*.py")
    ]
    words = {*re.findall(r"\w+", "\n".join(code)), *re.findall(r"--?[a-z][\w-]*", "\n".join(code))}
    names = {"the environment"}
    names |= {line for line in command_names() if set(re.findall(r"(?<= )--?[a-z][\w-]*", line)) <= words}
    names |= {line for line in setting_names() if set(re.findall(r"PACELINE_\w+", line)) <= words}
    for module, shown in IN_THE_MANUAL.items():
        for name in shown:
            path = f"{module}.{name}"
            members = MEMBERS[name].split() if name in MEMBERS else words | {"__enter__", "__exit__"}
            for line in object_names(path, getattr(importlib.import_module(module), name)):
                if member := re.match(r"\.(\w+)", rest := line.removeprefix(path)):
                    names |= {line} if member[1] in members else set()
                elif name not in MADE_BY_PACELINE or not rest or rest.startswith(" is a "):
                    names.add(line)
    return sorted(names)


def http_names(document):
    """From an OpenAPI document. The names of its schemas and of a route's placeholders are no part of a request."""
    for route, methods in document["paths"].items():
        route = "/".join("*" if part.startswith("{") else part for part in route.split("/"))
        for method, operation in methods.items():
            yield (path := f"{method.upper()} {route}")
            for each in (each for each in operation.get("parameters", []) if each["in"] != "path"):
                yield from _schema_names(document, each["schema"], f"{path} {each['in']} {each['name']}", sent=True)
                yield from [f"{path}{NEEDS}{each['name']}"] if each.get("required") else []
            body = operation.get("requestBody", {})
            yield from [f"{path}{NEEDS}a body"] if body.get("required") else []
            for media, content in body.get("content", {}).items():
                # What another kind of body needs is no demand on those who send the first kind.
                first, *others = content.get("schema", {}).get("anyOf") or [content.get("schema", {})]
                for number, schema in enumerate([first, *others]):
                    where = f"{path} {media} {f'(kind {number})' if number else ''}"
                    yield from _schema_names(document, schema, where, sent=True)
            for status, answer in operation["responses"].items():
                for media, content in answer.get("content", {}).items():
                    where = f"{path} gives {status} {media} "
                    yield from _schema_names(document, content.get("schema", {}), where, sent=False)


def _schema_names(document, schema, path, sent, within=()):
    if reference := schema.get("$ref"):
        if reference not in within:
            schema = document["components"]["schemas"][reference.rpartition("/")[2]] | schema
            del schema["$ref"]
            yield from _schema_names(document, schema, path, sent, (*within, reference))
        return
    fields = schema.get("properties", {})
    yield path
    yield from _default(path, schema["default"]) if sent and "default" in schema else ()
    path += "".join(f"[{fields[tag]['const']}]" for tag in ("kind", "name") if "const" in fields.get(tag, {}))
    yield path
    # An answer that is never null any more breaks no reader.
    if "type" in schema and (sent or schema["type"] != "null"):
        yield f"{path} may be of type {schema['type']}"
    choices = [schema["const"]] if "const" in schema else schema.get("enum", [])
    yield from (f"{path} may be {choice!r}" for choice in choices)
    yield from (f"{path}{NEEDS}{name}" for name in schema.get("required", []) if sent)
    below = [(path, each) for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, [])]
    below += [(f"{path}.{name}", each) for name, each in fields.items()]
    below += [(f"{path}.*", schema.get(key)) for key in ("items", "additionalProperties")]
    for where, each in below:
        yield from _schema_names(document, each, where, sent, within) if isinstance(each, dict) else ()
