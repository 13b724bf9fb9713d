"""Gets all that a workload needs onto this worker: its datasets, its checkpoint, its packages and its secrets."""

import secrets
import socket
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from paceline.errors import NotFoundError
from paceline.formats.pretrained import is_checkpoint, saved_model
from paceline.formats.roles import BUILTINS
from paceline.plane import room
from paceline.plane.records import DecisionsReport, Meeting, Pinned
from paceline.retries import retry
from paceline.spec import JobSpec, PredictSpec, ScriptSpec
from paceline.spec.decisions import Decision
from paceline.spec.image import IMAGE
from paceline.spec.training.pretrained import BASE, BASE_FIELD, TOKEN
from paceline.states import Outcome
from paceline_worker.attempt.environment import EnvironmentBuilder
from paceline_worker.attempt.fetching import needed_of
from paceline_worker.attempt.monitor import TICK_SECONDS
from paceline_worker.attempt.pretrained import BaseStocker
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.devices import LOOPBACK, find_interface
from paceline_worker.images.draft import refusal
from paceline_worker.images.stocking import ImageStocker
from paceline_worker.inputs.gathering import Inputs
from paceline_worker.inputs.models import ModelStocker
from paceline_worker.runtime.image import Image
from paceline_worker.runtime.packages import Installer, Pins
from paceline_worker.status import EndedEarlyError
from paceline_worker.workload import Launch, LocalDataset, Rendezvous, Resumed
from paceline_worker.workloads.scripts.shell import is_plain

OUTAGE_SECONDS = 86_400
"""How long ranks wait for one that waits for its data."""


class Preparation:
    def __init__(self, scope: AttemptScope) -> None:
        self.listener: socket.socket | None = None
        """On rank 0's worker, the socket at the rendezvous."""
        self._scope, self._context, self._settings = scope, scope.context, scope.context.settings
        self._ticket, self._assignment, self._spec = scope.ticket, scope.assignment, scope.spec
        self._outbox, self._check, self._held, self._scratch = scope.outbox, scope.check, scope.held, scope.scratch
        self._checkpoints = [needed_of(each, scope.assignment) for each in scope.assignment.checkpoints]
        self.inputs = Inputs(scope)
        self._fetcher = self.inputs.fetcher
        self._models, self._environment = ModelStocker(scope, self.inputs), EnvironmentBuilder(scope)
        self._packages: Path | None = None
        self._kernels = self.inputs.decoding_cache("kernels") if getattr(scope.spec, "compile", False) else None

    def prefetch(self) -> None:
        """Get only the image, into the cache."""
        self._image(self._secrets())

    def launch(self) -> Launch:
        assignment, settings, scratch = self._assignment, self._settings, self._scratch
        for folder in ("checkpoints", "work"):
            (scratch / folder).mkdir()
        values = self._secrets() if self._spec.factories() else {}
        address, interface = find_interface(LOOPBACK if assignment.nodes == 1 else self._context.advertise)
        spec, source = self._spec, self._spec.starts_from()
        image = self._image(values)
        datasets = self._datasets()
        rendezvous = self._follow() if assignment.first_rank else self._lead(address)
        start = next((each for each in assignment.checkpoints if each.id == rendezvous.checkpoint), None)
        if start:
            self._outbox.resumed_from(start.files)
        self._outbox.watch_for(values, scratch / "resume")
        warm_start = None
        if source and (source.is_input or not start):
            if not (pinned := self._fetcher.listing(source.field)):
                fault = f"{source.field}.job: {source.job} is no longer shared with {assignment.owner}"
                raise EndedEarlyError(Outcome.FAILED, fault, "data")
            if isinstance(spec, PredictSpec) and not is_checkpoint(pinned.files):  # the service found a model in it
                pinned = replace(pinned, files=saved_model(source.job, pinned.files))
            self._fetcher.warm_start(source.field, pinned, warm_start := scratch / "warm-start")
        if BASE not in datasets and (spec.base_model() or BASE_FIELD in assignment.inputs):
            datasets[BASE] = self._models.base(BASE_FIELD)
        streams = any(each.streamed for each in datasets.values())
        writes_manifests = isinstance(spec, JobSpec) and not assignment.first_rank
        lineage = retry(partial(self._context.plane.lineage, self._ticket), self._check) if writes_manifests else None
        return Launch(
            job_id=self._ticket.job_id,
            attempt=self._ticket.attempt,
            spec=spec.model_dump(mode="json") if spec.base_model() else assignment.spec,
            lineage=lineage,
            datasets=datasets,
            scratch=scratch,
            checkpoints=scratch / "checkpoints",
            kernels=self._kernels,
            stored_steps=self._fetcher.compiled_steps(assignment.compiled, scratch / "compiled"),
            resume=scratch / "resume" if start else None,
            resumed=Resumed.model_validate(start, from_attributes=True) if start else Resumed(),
            warm_start=warm_start,
            pause_at=assignment.pause_at,
            devices=dict(
                enumerate([*map(self._context.health.name, assignment.devices)] or ["cpu"], assignment.first_rank)
            ),
            world_size=max(1, assignment.ranks),
            node=assignment.node,
            nodes=assignment.nodes,
            threads=min(assignment.threads, self._spec.resources.max_threads or assignment.threads),
            whole_machine=len(assignment.devices) == self._context.info.devices and not spec.resources.cpus,
            rendezvous=rendezvous,
            interface=interface,
            # So that the monitor, which knows more, speaks first.
            timeout_seconds=settings.stall_seconds + (OUTAGE_SECONDS if streams else 5),
            limits=settings.limits,
            max_output_bytes=settings.max_output_bytes,
            user=self._environment.build(values, datasets, self._packages, self._kernels, image),
        )

    def _lead(self, address: str) -> Rendezvous:
        """Choose the checkpoint, the packages' versions and the place to meet, and tell the other workers."""
        self._stock_base()
        checkpoint = self._fetcher.newest_whole(self._checkpoints, self._scratch / "resume")
        pins = self._install(self._assignment.pins)
        if pins and pins != self._assignment.pins:
            self._outbox.record(Pinned(pins=pins))
        self.listener = self._held.enter_context(socket.create_server((address, 0), backlog=4096))
        # Bound, so that the kernel gives it to nobody else; not listening, so that the job can bind it too.
        spare = self._held.enter_context(socket.socket())
        spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        spare.bind((address, 0))
        rendezvous = Rendezvous(
            host=address,
            port=self.listener.getsockname()[1],
            spare_port=spare.getsockname()[1],
            token=secrets.token_hex(16),
            checkpoint=checkpoint.id if checkpoint else None,
            pins=pins,
        )
        self._outbox.record(Meeting(node=0, rendezvous=rendezvous.model_dump()))
        return rendezvous

    def _stock_base(self) -> None:
        """Have a hub's model stored, and decide on its commit for every later attempt."""
        if not (network := self._spec.base_model()) or not network.is_on_hub:
            return
        commit = BaseStocker(self._scope).stock(network, lambda: self._secrets().get(TOKEN))
        if network.pretrained != commit:
            network.pretrained = commit
            decision = Decision(value=commit, reason="the commit that its name stood for at the first attempt")
            self._outbox.record(DecisionsReport(decided={BASE_FIELD: decision}))

    def _follow(self) -> Rendezvous:
        """Wait for rank 0's worker to say where to meet, and get the checkpoint and the packages that it chose."""
        while not (published := retry(partial(self._context.plane.rendezvous, self._ticket), self._check)):
            self._check()
            time.sleep(TICK_SECONDS)
        rendezvous = Rendezvous(**published)
        for checkpoint in self._checkpoints:
            if checkpoint.id == rendezvous.checkpoint:
                self._fetcher.exactly(checkpoint, self._scratch / "resume")
        self._install(rendezvous.pins)
        return rendezvous

    def _image(self, values: dict[str, str]) -> Image | None:
        """The registry's secret is taken out of `values`, unless the job also asks for it as a variable."""
        if not (isinstance(spec := self._spec, ScriptSpec) and spec.image):
            return None
        secret = spec.image_secret and (values.get if spec.image_secret in spec.secrets else values.pop)(
            spec.image_secret
        )
        unpacked = ImageStocker(self._scope, self.inputs).stock(spec.image, secret)
        if not (unpacked.shell or (is_plain(spec.command) and is_plain(spec.resume_command or []))):
            raise refusal("it has no shell, so the command must be a list of words, or a line with nothing but words")
        return self._context.tools.image(unpacked, self._scratch / "image")

    def _datasets(self) -> dict[str, LocalDataset]:
        """Those that the spec names. The disk must also take the checkpoint that the job resumes from, and the next."""
        named, stored = self._spec.uploads(), self._checkpoints
        builtin = {
            role: LocalDataset(name=name, cache=self.inputs.decoding_cache(name.replace(":", "-")))
            for role, name in named.items()
            if name in BUILTINS
        }
        latest = sum(file["size"] for checkpoint in stored[-1:] for file in checkpoint.files.values())
        parents = self._spec.parents()
        models = {role: self._models.folder(role) for role in named if role in parents and parents[role].use == "model"}
        others = {role: name for role, name in named.items() if role not in (*builtin, *models, IMAGE)}
        return builtin | models | self.inputs.gather(others, {"checkpoints": 2 * latest} | room.asked_for(self._spec))

    def _secrets(self) -> dict[str, str]:
        try:
            return retry(partial(self._context.plane.secrets, self._ticket), self._check)
        except NotFoundError as error:
            raise EndedEarlyError(Outcome.FAILED, f"secrets: {error}", "environment") from None

    def _install(self, pins: dict[str, object] | None) -> dict[str, object] | None:
        if not self._spec.packages:
            return None
        runtime = self._context.policy.runtime(neighbours=self._assignment.neighbours)
        installer = Installer(self._scope.enclosure, runtime, self._scope.owner_key, self._check)
        wanted = Pins.model_validate(pins) if pins else None
        self._packages, found = installer.environment(self._spec, self._scratch / "work", wanted, self._held)
        if found != wanted:
            self._outbox.event("packages", f"It runs with {', '.join(found.packages)}.")
            if found.warning:
                self._outbox.event("warning", found.warning)
        return found.model_dump()
