"""The parts of the OpenAPI document that FastAPI cannot derive, because the routes read their own bodies."""

from typing import Any, get_args

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from paceline.spec import JobSpec, PredictSpec, ScriptSpec
from paceline.spec.labels import LabelChanges
from paceline_api.problems import Problem

_REFERENCE = "#/components/schemas/{model}"
_referred: list[type[BaseModel]] = [Problem]
"""The models that the routes refer to, whose schemas the document must hold."""

JOB_EXAMPLES: dict[str, dict[str, Any]] = {
    "Classify digits": {"trainer": {"kind": "supervised"}, "data": {"train": "builtin:digits"}},
    "Regression, with an optimizer and a network of your choice": {
        "name": "diabetes",
        "trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [64]}},
        "data": {"train": "builtin:diabetes", "validation_fraction": 0.2},
        "epochs": 20,
        "batch_size": 32,
        "optimizer": {"name": "SGD", "lr": 0.01, "args": {"momentum": 0.9}},
    },
}
SWEEP_EXAMPLES: dict[str, dict[str, Any]] = {
    "Find a learning rate": {
        "trainer": {"kind": "supervised"},
        "data": {"train": "builtin:wine"},
        "sweep": {"parameters": {"optimizer.lr": {"min": 1e-4, "max": 0.1, "log": True}}, "trials": 8},
    }
}
CHANGE_EXAMPLES: dict[str, dict[str, Any]] = {"Train for longer": {"epochs": 30}, "Change nothing": {}}


def document_body(models: Any, examples: dict[str, dict[str, Any]], required: bool) -> dict[str, Any]:
    """`models` is a model, or a union of them."""
    named = get_args(models) or [models]
    _referred.extend(each for each in named if each not in _referred)
    choices = [{"$ref": _REFERENCE.format(model=each.__name__)} for each in named]
    schema = {"anyOf": choices} if len(choices) > 1 else choices[0]
    content = {"schema": schema, "examples": {summary: {"value": value} for summary, value in examples.items()}}
    return {
        "requestBody": {"required": required, "content": {"application/json": content, "application/yaml": content}}
    }


JOB_BODY = document_body(JobSpec | ScriptSpec | PredictSpec, JOB_EXAMPLES, required=True)
LABELS_BODY = document_body(LabelChanges, {"Rename and tag": {"name": "baseline", "tags": ["paper"]}}, required=True)

UPLOAD_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {
                    "type": "object",
                    "required": ["name", "file"],
                    "properties": {
                        "name": {"type": "string", "examples": ["fashion-train"]},
                        "project": {"type": "string"},
                        "file": {"type": "array", "items": {"type": "string", "format": "binary"}},
                    },
                }
            }
        },
    }
}


def complete(app: FastAPI) -> None:
    derive = app.openapi

    def openapi() -> dict[str, Any]:
        document = derive()
        if "JobSpec" not in document["components"]["schemas"]:
            _, schemas = models_json_schema([(model, "validation") for model in _referred], ref_template=_REFERENCE)
            document["components"]["schemas"].update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]
