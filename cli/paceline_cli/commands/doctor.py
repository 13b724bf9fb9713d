"""`paceline doctor`: checks this machine and, with --train, that it keeps the promise."""

import signal
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import paceline
from paceline.errors import PacelineError
from paceline.home import Home
from paceline_cli.commands.server import Accelerator, Kind
from paceline_cli.display import AsJson, plain, print_json, say
from paceline_cli.embedded import embedded_service

if TYPE_CHECKING:
    from paceline.settings import Settings
    from paceline_worker.doctor.checks import Finding
    from paceline_worker.doctor.report import Checkup

Show = Callable[[str], None]

SEVERAL = 2
"""The ranks that share a CPU, or the only GPU."""
STALL_SECONDS = 120


def doctor(
    accelerator: Kind = Accelerator.AUTO,
    train: Annotated[
        bool, typer.Option("--train", help="Also train each family, kill and resume it, and compare the bits.")
    ] = False,
    only: Annotated[list[str] | None, typer.Option(help="With --train, just this job or family. Repeatable.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="With --train, the report's file.", show_default="paceline-doctor-TIME.txt")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check this machine as a worker, and the services that are configured. Exits 1 if something is wrong."""
    from paceline.settings import Settings

    def show(line: str) -> None:
        if not as_json:
            print(plain(line), flush=True)

    if not train:
        if only or report:
            raise PacelineError("--only and --report go with --train")
        findings = _check(Settings.load(), accelerator, show)
        if as_json:
            print_json([finding._asdict() for finding in findings])
        raise typer.Exit(int(any(finding.status == "failed" for finding in findings)))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its folder is removed
    with tempfile.TemporaryDirectory(prefix="paceline-doctor-") as folder:
        found = _train(Path(folder), accelerator, only or [], show)
    for line in ["", *found.conclusion()]:
        show(line)
    if as_json:
        print_json(found.as_json())
    (report := report or Path(time.strftime("paceline-doctor-%Y%m%d-%H%M%S.txt"))).write_text(found.as_text())
    say(f"The report, to attach to a bug, is in {report}.")
    raise typer.Exit(int(not found.passed))


def _check(settings: "Settings", accelerator: str, show: Show) -> list["Finding"]:
    from paceline_cli import server_checks
    from paceline_worker.doctor import examine

    findings = []
    for finding in examine(settings, accelerator, server_checks.checks(settings)):
        findings.append(finding)
        show(str(finding))
    return findings


def _train(folder: Path, accelerator: str, only: list[str], show: Show) -> "Checkup":
    from paceline.errors import unknown
    from paceline.settings import Settings
    from paceline_worker.doctor.drills import drills
    from paceline_worker.doctor.report import Checkup
    from paceline_worker.doctor.training import Examiner

    began, specs = time.monotonic(), drills(folder)
    names = {name: {name, spec["trainer"]["kind"]} for name, spec in specs.items()}
    for wrong in set(only).difference(*names.values()):
        raise PacelineError(f"--only: {unknown('job', wrong, specs)}")
    # Of the settings in the environment it takes one, so that it touches none of a cluster's servers.
    settings = Settings.model_construct(
        home=folder / "home", allow_user_code=True, stall_seconds=STALL_SECONDS, rank_env=Settings.load().rank_env
    )
    report = Checkup(_check(settings, accelerator, show))
    if not report.passed:  # each job would only wait for the same fault
        return report
    with (
        embedded_service(settings, "127.0.0.1", 0, threading.Event(), None, accelerator, SEVERAL, SEVERAL) as url,
        paceline.Client(url, Home(settings.home).token()) as client,
    ):
        report.worker = client.workers()[0]
        if report.worker["accelerator"] == "cuda" and " + " in (models := report.worker["platform"]):
            raise PacelineError(f"unlike GPUs give unlike bits ({models}); pick one model with CUDA_VISIBLE_DEVICES")
        examiner = Examiner(client, report.ranks)
        show("")
        show(report.heading())
        for name in (name for name in specs if not only or names[name] & set(only)):
            report.verdicts.append(verdict := examiner.examine(name, specs[name]))
            show(report.row(verdict))
    report.seconds = round(time.monotonic() - began, 1)
    return report
