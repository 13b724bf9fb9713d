"""The part of the client that is for named models."""

from paceline.client.transport import Json, Transport, json_body, route
from paceline.errors import NotFoundError
from paceline.names import LATEST, split_model_reference


class Models:
    _api: Transport

    def models(self, *, project: str | None = None) -> list[Json]:
        """Named models, newest first, each with its `aliases`."""
        return list(self._api.items("/models", project=project))

    def model(self, name: str) -> Json:
        """One of them."""
        return dict(self._api.get(route("models", name)))

    def change_model(self, name: str, *, project: str | None) -> Json:
        """Put a model into a project, or with None make it private. `share` shares its jobs and their data."""
        return dict(self._api.call("PATCH", route("models", name), **json_body({"project": project})))

    def delete_model(self, name: str) -> None:
        """Remove a model that has no alias, with its versions. Their jobs stay."""
        self._api.call("DELETE", route("models", name))

    def add_version(self, name: str, job_id: str, checkpoint: str = "best", *, note: str | None = None) -> Json:
        """Make a checkpoint a model's next `version`, and keep all that it was made from. The first makes the model."""
        body = json_body({"job": job_id, "checkpoint": checkpoint, "note": note})
        return dict(self._api.call("POST", route("models", name, "versions"), **body))

    def versions(self, name: str) -> list[Json]:
        """A model's versions, newest first."""
        return list(self._api.items(route("models", name, "versions")))

    def version(self, name: str, version: int | str = LATEST) -> Json:
        """One version, by its number or an alias, with its `job`, its `checkpoint` and the `spec` that made it."""
        return dict(self._api.get(route("models", name, "versions", str(version))))

    def delete_version(self, name: str, version: int) -> None:
        """Remove a version that has no alias."""
        self._api.call("DELETE", route("models", name, "versions", str(version)))

    def set_alias(self, name: str, alias: str, version: int | str) -> Json:
        """Make an alias stand for a version, which is given by its number or by another alias."""
        return dict(self._api.call("PUT", route("models", name, "aliases", alias), **json_body({"version": version})))

    def remove_alias(self, name: str, alias: str) -> None:
        """Remove an alias. Its history stays."""
        self._api.call("DELETE", route("models", name, "aliases", alias))

    def alias_history(self, name: str, alias: str | None = None) -> list[Json]:
        """Each move of a model's aliases, newest first: who made it, when, and from which version to which."""
        return list(self._api.items(route("models", name, "history"), alias=alias))

    def _version_named(self, reference: str) -> Json:
        if not (found := self.version(*split_model_reference(reference)))["job"]:
            raise NotFoundError(f'the job of version {found["version"]} of "{found["model"]}" is not shared with you')
        return found
