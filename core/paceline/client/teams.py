"""The part of the client that is for projects, their usage, and the channels that notifications go to."""

from collections.abc import Sequence

from paceline.client.transport import Json, Transport, json_body, route
from paceline.usage import Moment, period


class Teams:
    _api: Transport

    def projects(self) -> list[Json]:
        """The projects that you are a member of, each with its `owner` and its `members`."""
        return list(self._api.items("/projects"))

    def project(self, name: str) -> Json:
        """One of them."""
        return dict(self._api.get(route("projects", name)))

    def create_project(self, name: str) -> Json:
        """Make a project, with you as its owner."""
        return dict(self._api.call("POST", "/projects", **json_body({"name": name})))

    def delete_project(self, name: str) -> None:
        """Remove a project. What was in it stays, and is private to its owner."""
        self._api.call("DELETE", route("projects", name))

    def add_member(self, project: str, user: str) -> Json:
        """Let a user see all that is in your project, and add to it."""
        return dict(self._api.call("PUT", route("projects", project, "members", user)))

    def remove_member(self, project: str, user: str) -> None:
        """End a user's access at once. Any member may leave."""
        self._api.call("DELETE", route("projects", project, "members", user))

    def share(self, project: str, ids: Sequence[str], *, dry_run: bool = False) -> Json:
        """Put jobs and sweeps into a project with the datasets, code and jobs that they read.

        Returns those that it `shared`, and those that it `withheld` as they are another user's or another project's.
        """
        options = json_body({"ids": list(ids)}) | {"params": {"dry_run": dry_run}}
        return dict(self._api.call("POST", route("projects", project, "share"), **options))

    def usage(
        self, by: str | Sequence[str] = "user", since: Moment | None = None, until: Moment | None = None
    ) -> list[Json]:
        """`device_seconds` and `jobs`, by any of user, project and device.

        The period runs from the start of `since` to the end of `until`. A date with no time zone is in this machine's.
        """
        start, end = (each and each.isoformat() for each in period(since, until))
        return list(self._api.items("/usage", by=by if isinstance(by, str) else ",".join(by), since=start, until=end))

    def channels(self) -> list[Json]:
        """The channels that a spec may name in `notify`."""
        return list(self._api.items("/channels"))

    def create_channel(self, name: str, url: str) -> Json:
        """For the administrator: make a channel for an Apprise URL. A name that is taken is refused."""
        return dict(self._api.call("POST", "/channels", **json_body({"name": name, "url": url})))

    def set_channel(self, name: str, url: str) -> Json:
        """For the administrator: make a channel, or give it another Apprise URL."""
        return dict(self._api.call("PUT", route("channels", name), **json_body({"url": url})))

    def test_channel(self, name: str) -> None:
        """For the administrator: send a message now. Raises ApiError if it is not delivered."""
        self._api.call("POST", route("channels", name, "test"))

    def delete_channel(self, name: str) -> None:
        """For the administrator: remove a channel."""
        self._api.call("DELETE", route("channels", name))
