"""`paceline doctor`: whether this machine can serve as a worker, and what would mend it if not."""

from collections.abc import Iterator, Sequence

from paceline.settings import Settings
from paceline_worker.doctor import host
from paceline_worker.doctor.checks import Check, Finding, run_checks


def examine(settings: Settings, accelerator: str, more: Sequence[Check]) -> Iterator[Finding]:
    """The findings, as they come. Each check runs in a fork of this process, so call it with no other thread."""
    gpus = 0
    try:
        from paceline_worker.doctor import devices
    except (ImportError, OSError) as error:
        yield Finding("torch", "failed", f"torch does not load: {error}. Install it again.")
    else:
        gpus = yield from devices.examine(accelerator)
    of_own_code = [host.limits_check(settings), *host.sandbox_checks(settings), *host.image_checks(settings)]
    yield from run_checks([*host.checks(settings.home, gpus), *of_own_code, *more])
