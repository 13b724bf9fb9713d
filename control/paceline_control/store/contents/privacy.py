"""Which of a checkpoint's files only the job's owner may have, as they hold one of the job's secrets."""

from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.models import Job, Json


def withheld(job: Job, files: Json, reader: str) -> dict[str, str]:
    """The names of the files that `reader` may not have, each with the name that may be shown for it."""
    if reader == job.owner or not job.spec.get("secrets"):
        return {}
    # A file with no verdict was stored by a release that did not look. Only own code is given secrets.
    doubt = reader != ADMIN and any(map(job.spec.get, ("command", "code", "packages")))
    return {name: shown for name, file in files.items() if (shown := file.get("private", doubt and name))}


def has_private(files: Json) -> bool:
    return any(file.get("private") for file in files.values())


def refusal(job: Job, name: str) -> str:
    return f"{name} may hold one of the secrets of {job.id}, so only {job.owner} may have it"
