"""What a worker offers, and the address at which its ranks meet those of other workers."""

import ipaddress
import logging
import secrets
import socket
from dataclasses import dataclass, field

import psutil

from paceline.errors import PacelineError
from paceline.machine import usable_cores, usable_memory
from paceline.plane.interface import WorkerInfo
from paceline_worker.lifetime import Lifetime
from paceline_worker.runtime.forkserver import Hardware

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Options:
    name: str | None = None
    devices: int | None = None
    accelerator: str = "auto"
    advertise: str | None = None
    cpu_slots: int | None = None
    """The devices to offer if `devices` is not given and there is no GPU."""
    gpu_slots: int = 1
    """The devices to offer if `devices` is not given and there is one GPU. They share it."""
    labels: dict[str, str] = field(default_factory=dict)
    pool: str | None = None
    pilot: str | None = None
    lifetime: Lifetime = field(default_factory=Lifetime)


def describe_worker(options: Options, hardware: Hardware, lease_seconds: float) -> WorkerInfo:
    """Its GPUs or, having none, two CPU slots. Each device gets an equal share of the cores."""
    cores = usable_cores()
    if options.accelerator == "cuda" or (options.accelerator == "auto" and hardware.gpus):
        accelerator, devices = "cuda", options.devices or len(hardware.gpus) or 1
        if devices > len(hardware.gpus):
            cause = f". {hardware.cuda_fault}" if hardware.cuda_fault else ""
            raise PacelineError(f"asked for {devices} GPUs, but torch sees {len(hardware.gpus)}{cause}")
        if len(hardware.gpus) == 1 and not options.devices:
            devices = options.gpu_slots
        model = " + ".join(sorted(set(hardware.gpus[:devices])))
    else:
        if hardware.cuda_fault and options.accelerator == "auto":
            log.warning("The worker offers only its CPU, as its GPUs cannot be used. %s", hardware.cuda_fault)
        accelerator, devices, model = "cpu", options.devices or options.cpu_slots or min(2, cores), hardware.cpu
    gpus = hardware.gpus[:devices] if accelerator == "cuda" else []
    worker_id = f"worker-{secrets.token_hex(6)}"
    return WorkerInfo(
        id=worker_id,
        name=options.name or f"{socket.gethostname()}-{worker_id[-4:]}",
        accelerator=accelerator,
        devices=devices,
        platform=f"{model} with torch {hardware.torch}",
        threads=max(1, cores // devices),
        lease_seconds=lease_seconds,
        device_platforms=[f"{each} with torch {hardware.torch}" for each in gpus] if len(set(gpus)) > 1 else [],
        labels=({"gpu": model} if gpus else {}) | options.labels,
        cpus=cores,
        memory=usable_memory(),
        gpu_memory=(hardware.gpu_memory * devices)[:devices] if gpus else [],  # slots may share one
        pool=options.pool,
        pilot=options.pilot,
    )


def find_interface(host: str | None) -> tuple[str, str]:
    """The IPv4 address of `host`, by default this machine's name, and the network interface that has it."""
    host = host or socket.gethostname()
    try:
        address = socket.gethostbyname(host)
    except OSError as error:
        raise PacelineError(f"the worker cannot resolve {host} ({error}); start it with --advertise ADDRESS") from None
    wanted = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == wanted for each in addresses):
            return address, interface
    raise PacelineError(f"{address} is not an address of the worker's machine; check --advertise")
