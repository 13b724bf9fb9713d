"""The parts of the OpenAPI document that FastAPI cannot derive, because the routes read their own bodies."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from paceline.spec import JobChanges, JobSpec
from paceline_api.forms import NewUser, UserChanges
from paceline_api.problems import Problem

_REFERENCE = "#/components/schemas/{model}"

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
CHANGE_EXAMPLES: dict[str, dict[str, Any]] = {"Train for longer": {"epochs": 30}, "Change nothing": {}}


def document_body(model: type[BaseModel], examples: dict[str, dict[str, Any]], required: bool) -> dict[str, Any]:
    schema = {"$ref": _REFERENCE.format(model=model.__name__)}
    content = {"schema": schema, "examples": {summary: {"value": value} for summary, value in examples.items()}}
    return {
        "requestBody": {"required": required, "content": {"application/json": content, "application/yaml": content}}
    }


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
            models: list[type[BaseModel]] = [JobSpec, JobChanges, NewUser, UserChanges, Problem]
            _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
            document["components"]["schemas"].update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]
