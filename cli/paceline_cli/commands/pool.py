"""The commands that run a pool, which starts workers when jobs wait for them."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.errors import PacelineError
from paceline_cli.commands.server import Accelerator, Kind, begin

if TYPE_CHECKING:
    from paceline_cli.pools.backend import Backend, Recipe

log = logging.getLogger(__name__)

PoolName = Annotated[str, typer.Option(help="Unique in the service. A restart under it finds its pilots again.")]
MaxWorkers = Annotated[int, typer.Option(min=0, max=10_000, help="The most workers at once, pending ones included.")]
EachDevices = Annotated[int, typer.Option(min=1, max=1024, help="How many devices each worker offers.")]
EachLabel = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A label of each worker.")]
IdleSeconds = Annotated[float, typer.Option(min=1, max=10**7, help="How long a worker stays with no job.")]
PollSeconds = Annotated[float, typer.Option(min=0.1, max=600, help="How often to ask for the pilots' states.")]

pool = typer.Typer(
    no_args_is_help=True,
    help="Start workers when jobs wait, and none when none do. Needs PACELINE_URL and PACELINE_WORKER_TOKEN.",
)


@pool.command()
def slurm(
    context: typer.Context,
    name: PoolName,
    max_workers: MaxWorkers,
    devices: EachDevices,
    options: Annotated[list[str] | None, typer.Argument(metavar="-- SBATCH_OPTIONS", show_default=False)] = None,
    label: EachLabel = None,
    accelerator: Kind = Accelerator.AUTO,
    setup: Annotated[str, typer.Option(help="Shell commands to run before the worker, such as `module load`.")] = "",
    idle_seconds: IdleSeconds = 300,
    poll_seconds: PollSeconds = 10,
) -> None:
    """Run workers as Slurm jobs. What follows `--` goes to sbatch."""
    from paceline_cli.pools.slurm import SlurmBackend

    _run(context, lambda recipe: SlurmBackend(recipe, options or [], setup), [options, setup])


@pool.command()
def kubernetes(
    context: typer.Context,
    name: PoolName,
    max_workers: MaxWorkers,
    devices: EachDevices,
    pod: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="The manifest of a worker's Pod.")],
    namespace: Annotated[str | None, typer.Option(show_default="the pod's, or else kubectl's")] = None,
    label: EachLabel = None,
    accelerator: Kind = Accelerator.AUTO,
    idle_seconds: IdleSeconds = 300,
    poll_seconds: PollSeconds = 2,
) -> None:
    """Run workers as pods."""
    from paceline_cli.pools.kubernetes import KubernetesBackend

    _run(context, lambda recipe: KubernetesBackend(recipe, pod, namespace, devices), pod.read_bytes())


@pool.command()
def command(
    context: typer.Context,
    name: PoolName,
    max_workers: MaxWorkers,
    devices: EachDevices,
    start: Annotated[str, typer.Option(help="Runs $PACELINE_WORKER_COMMAND on a new machine, $PACELINE_PILOT.")],
    stop: Annotated[str, typer.Option(help="Removes the machine $PACELINE_PILOT, if there is one.")],
    label: EachLabel = None,
    accelerator: Kind = Accelerator.AUTO,
    idle_seconds: IdleSeconds = 300,
    poll_seconds: PollSeconds = 2,
) -> None:
    """Start and stop workers with your own commands, such as a cloud's."""
    from paceline_cli.pools.command import CommandBackend

    _run(context, lambda recipe: CommandBackend(recipe, start, stop), start)


def _run(context: typer.Context, make: Callable[["Recipe"], "Backend"], particulars: object) -> None:
    """`particulars` is whatever else decides what a worker gets."""
    from pydantic import ValidationError

    from paceline.plane.pools import PoolInfo, PoolOrders, PoolReport
    from paceline.plane.remote import connect
    from paceline.settings import Settings
    from paceline.spec.resources import parse_labels
    from paceline_cli.pools.backend import Recipe
    from paceline_cli.pools.process import PoolProcess

    given: dict[str, Any] = context.params
    try:
        info = PoolInfo(
            id=f"pool-{secrets.token_hex(6)}",
            backend=context.command.name,
            # A job spans only the workers of one site, and nothing says that another pool's can reach these.
            labels={"site": given["name"]} | parse_labels(given["label"]),
            recipe=hashlib.sha256(repr(particulars).encode()).hexdigest(),
            **{name: given[name] for name in ("name", "max_workers", "devices", "accelerator")},
        )
    except ValidationError as error:
        raise PacelineError(f"--name: {error.errors()[0]['msg']}") from None
    stop = begin(settings := Settings.load())
    service = connect(settings)
    assert settings.worker_token
    options = [f"--devices={info.devices}", f"--accelerator={info.accelerator}"]
    options += [f"--exit-when-idle={given['idle_seconds']:g}", *(f"--label={k}={v}" for k, v in info.labels.items())]
    recipe = Recipe(info.name, service.url, settings.worker_token.get_secret_value().strip(), options, settings.home)
    (backend := make(recipe)).check()

    def send(report: PoolReport) -> PoolOrders:
        return PoolOrders(**service.call("POST", "/pools/reports", json=report.model_dump(mode="json")))

    log.info('The pool "%s" starts up to %d workers, in pilots named %s-*.', info.name, info.max_workers, recipe.key)
    PoolProcess(info, recipe, backend, send, given["poll_seconds"]).run(stop)
