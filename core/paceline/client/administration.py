"""The part of the client that is for the administrator."""

from collections.abc import Sequence
from typing import Any

from paceline.client.transport import Json, Transport, json_body, route


class Administration:
    _api: Transport

    def users(self) -> list[Json]:
        """Each with its limits, and what it uses now."""
        return list(self._api.items("/users"))

    def create_user(self, name: str, **limits: Any) -> Json:
        """The user with its `token`, which is shown only now. Limits: devices, queued_jobs, stored_bytes, priority."""
        return dict(self._api.call("POST", "/users", **json_body({"name": name, "limits": limits})))

    def change_user(self, name: str, *, disabled: bool | None = None, **limits: Any) -> Json:
        """Limits that are not named stay as they are, and None lifts one."""
        return dict(
            self._api.call("PATCH", route("users", name), **json_body({"disabled": disabled, "limits": limits}))
        )

    def replace_token(self, name: str) -> Json:
        """The user with a new `token`, which is shown only now. The old one stops working."""
        return dict(self._api.call("POST", route("users", name, "token")))

    def worker_tokens(self) -> list[Json]:
        """Each with its `projects`, and the number of `workers` that it has now."""
        return list(self._api.items("/worker-tokens"))

    def create_worker_token(self, name: str, projects: Sequence[str] = ()) -> Json:
        """Its `token` is shown only now. With `projects`, its workers run only those projects' jobs."""
        named = [projects] if isinstance(projects, str) else list(projects)
        return dict(self._api.call("POST", "/worker-tokens", **json_body({"name": name, "projects": named})))

    def revoke_worker_token(self, name: str) -> None:
        """Its workers lose their access at once, and their jobs move."""
        self._api.call("DELETE", route("worker-tokens", name))

    def pools(self) -> list[Json]:
        """The pools that start workers, each with its `state`, its `pilots` and any `fault`."""
        return list(self._api.items("/pools"))

    def drain(self, worker: str) -> Json:
        """Have a worker hand its jobs back, and give it no more. This does not wait for their checkpoints."""
        return dict(self._api.call("POST", route("workers", worker, "drain")))

    def undrain(self, worker: str) -> Json:
        """Let a drained worker take jobs again."""
        return dict(self._api.call("POST", route("workers", worker, "undrain")))

    def hold_for_backup(self, name: str, seconds: float) -> None:
        """Have no stored object deleted for so long, while a backup is taken. With 0 seconds, the hold ends."""
        self._api.call("PUT", route("backups", name), **json_body({"seconds": seconds}))
