"""Downloads a pretrained model from the Hugging Face Hub, at one commit."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from paceline.errors import PacelineError
from paceline.formats.pretrained import SAVED_TOOL_TEMPLATE, TOOL_TEMPLATE, PretrainedError, check_settings, used_files
from paceline.spec.training.pretrained import TOKEN

TIMEOUT_SECONDS = 30
UNSTATED_RESET_SECONDS = 60
_GIVE_TOKEN = f"store a token with `paceline secrets set {TOKEN}`, and add `secrets: [{TOKEN}]` to the spec"


class HubDownError(PacelineError):
    """The hub gave no answer, and may later."""

    reset_seconds: int | None = None
    """If it has had too many requests, how long until it takes more."""


class HubModel:
    def __init__(
        self,
        reference: str,
        token: str | bool | None = None,
        folder: Path | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """With no `token`, this machine's own login counts; with False, none. `folder` replaces the hub's cache."""
        self._repository, _, self._revision = reference.partition("@")
        self._token, self._folder, self._timeout = token, folder, timeout

    @property
    def reference(self) -> str:
        return "@".join(filter(None, [self._repository, self._revision]))

    def pin(self) -> list[str]:
        """Replace the revision with its commit, and return the names of the files that are used."""
        with self._explained():
            info = HfApi(token=self._token).model_info(
                self._repository, revision=self._revision or None, timeout=self._timeout
            )
        listed = [each.rfilename for each in info.siblings or [] if each.rfilename != TOOL_TEMPLATE]
        names = used_files(self.reference, listed)
        self._revision = str(info.sha)
        return names

    def size(self, names: Iterable[str]) -> int:
        with self._explained():
            urls = (hf_hub_url(self._repository, name, revision=self._revision) for name in names)
            return sum(get_hf_file_metadata(url, token=self._token, timeout=self._timeout).size or 0 for url in urls)

    def download(self, names: Collection[str], known: Callable[[], Collection[str]]) -> dict[str, Path]:
        """The weights come last, so that a model that cannot be used is refused at once."""
        files = self.fetch(name for name in names if not name.endswith(".safetensors"))
        check_settings(self._repository, files, known)
        return files | self.fetch(name for name in names if name.endswith(".safetensors"))

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        options: dict[str, Any] = {"revision": self._revision, "token": self._token, "local_dir": self._folder}
        with self._explained():
            there = (SAVED_TOOL_TEMPLATE if name == TOOL_TEMPLATE else name for name in names)
            return {Path(name).name: Path(hf_hub_download(self._repository, name, **options)) for name in there}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        model = self._repository
        try:
            yield
        except errors.GatedRepoError:
            remedy = f"with the account that {TOKEN} belongs to" if self._token else f"then {_GIVE_TOKEN}"
            raise PretrainedError(f"{model} is gated. Accept its terms on its page, {remedy}") from None
        except errors.RevisionNotFoundError:
            raise PretrainedError(f'{model} has no revision "{self._revision}"') from None
        except Exception as error:  # the hub's client raises those of its HTTP library too
            cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            if status in (400, 401, 403, 404):
                private = f"check that {TOKEN} may read it" if self._token else _GIVE_TOKEN
                raise PretrainedError(
                    f'"{self.reference}" was not found on the hub. Check its spelling. If it is private, {private}. '
                    "For a local folder, write ./ before its name"
                ) from None
            said = f"status {status}" if status else f"{type(error).__name__}: {error}".splitlines()[0]
            down = HubDownError(f"{model} could not be downloaded from the hub ({said})")
            if isinstance(cause, errors.HfHubHTTPError) and status == 429:
                down.reset_seconds = _reset_seconds(cause.response.headers)
            raise down from None


def _reset_seconds(headers: Mapping[str, str]) -> int:
    if limit := parse_ratelimit_headers(headers):
        return limit.reset_in_seconds
    return int(after) if (after := headers.get("retry-after", "")).isdecimal() else UNSTATED_RESET_SECONDS
