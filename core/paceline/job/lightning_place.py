"""What a Lightning checkpoint leaves out: the place in the epoch, the random state, and the metrics so far.

Lightning's own restart begins the data anew, and skips some of the first epoch's hooks and schedulers. So a resumed
fit begins its epoch as the first attempt did, from the same random state, and reads past the batches that are done.
"""

from __future__ import annotations

import copy
import random
import sys
from contextlib import ExitStack
from typing import Any, Callable, Dict  # noqa: UP035 - for Python 3.8

import torch
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from paceline.job.wrapping import wrapped

State = Dict[str, Any]  # noqa: UP006
Call = Callable[[], None]


class Place:
    """It calls `between(new_epoch)` wherever all that belongs to the last step has run, and nothing of the next."""

    def __init__(self, trainer: Any, between: Callable[[bool], None]) -> None:
        self._trainer, self._loop, self._between = trainer, trainer.fit_loop, between
        self._saved: State | None = None
        self._saved_loaders: list[State] = []
        self._own: State = {}
        """This rank's part of what was saved."""
        self._sums: State = {}
        """Of the logged values that the resumed epoch has yet to log again."""
        self._loaded: State | None = None
        self._began: State = {}
        """The random states from which the loader was made, and the epoch began."""
        self._reloaded_at = -1.0
        self._reuses_iterator = self._in_epoch = self._has_begun = False
        self._step = -1

    def watch_loader(self, stack: ExitStack) -> None:
        stack.enter_context(wrapped(self._loop, "setup_data", self._make_loader))

    def watch_epochs(self, stack: ExitStack) -> None:
        stack.enter_context(wrapped(self._loop, "on_advance_start", self._begin_epoch))
        stack.enter_context(wrapped(self._loop.epoch_loop, "on_run_start", self._open_data))
        stack.enter_context(wrapped(self._loop.epoch_loop, "advance", self._take_batch))

    def state(self) -> State:
        """Only tensors and plain values, so that the checkpoint still loads with `weights_only`. Every rank calls."""
        trainer, now = self._trainer, self._random_state()
        own = {
            "loaded": self._loaded,
            "began": self._began if self._in_epoch else now,
            "now": now,
            "logged": dict(trainer.callback_metrics),
            "sums": {key: _totals(each) for key, each in self._running_sums().items()} if self._in_epoch else {},
            "metrics": {name: _totals(each) for name, each in self._metrics().items()},
        }
        ranks = [apply_to_collection(own, torch.Tensor, lambda tensor: tensor.detach().cpu())] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, ranks[0])  # noqa: TID251 - the script's own group
        return {
            "progress": self._loop.epoch_loop.batch_progress.state_dict() if self._in_epoch else None,
            "reloaded_at": self._reloaded_at if self._in_epoch else self._loop._last_train_dl_reload_epoch,
            "reuses_iterator": self._in_epoch and self._reuses_iterator,
            "should_stop": trainer.should_stop,
            "ranks": ranks,
        }

    def load(self, state: State, checkpoint: State) -> None:
        self._saved = state
        self._saved_loaders = checkpoint["loops"]["fit_loop"]["state_dict"].get("combined_loader", [])
        if (rank := self._trainer.global_rank) < len(state["ranks"]):
            self._own = state["ranks"][rank]
        else:  # a rank that is new keeps its own noise
            self._own = {"logged": state["ranks"][0]["logged"]}

    def run(self, run: Call) -> bool:
        """Run the fit's loop, and say whether anything was left to train."""
        if self._saved:
            self._trainer.should_stop = self._saved["should_stop"]
            self._trainer.callback_metrics.update(self._on_device(self._own["logged"]))
        run()
        self._in_epoch = False
        if self._saved and not self._has_begun:
            self._forget_restart()
            self._set_random_state(self._own.get("now"))
        return self._has_begun

    def _make_loader(self, make: Call) -> None:
        if self._saved and self._loop._combined_loader is None:
            self._set_random_state(self._own.get("loaded"))
        before, state = self._loop._combined_loader, self._random_state()
        make()
        if self._loop._combined_loader is not before:
            self._loaded = dict(state, generators=[])

    def _begin_epoch(self, begin: Call) -> None:
        loop, saved = self._loop, self._saved
        self._in_epoch = False
        if self._has_begun:
            self._between(True)
        self._has_begun, self._step = True, self._trainer.global_step
        if saved:
            self._forget_restart()
            self._set_random_state(self._own.get("began"))
            loop._last_train_dl_reload_epoch = saved["reloaded_at"]
        self._began, self._reloaded_at = self._random_state(), loop._last_train_dl_reload_epoch
        self._begin_again(begin) if saved and saved["progress"] else begin()

    def _begin_again(self, begin: Call) -> None:
        """The hooks run again, as modules set attributes in them. The rates stay as the first run left them."""
        for counts in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            counts.ready = counts.started = counts.processed
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        states = [copy.copy(each.state_dict()) for each in schedulers]
        rates = [(group, group.get("lr")) for each in self._trainer.optimizers for group in each.param_groups]
        begin()
        for index, scheduler in enumerate(schedulers):
            scheduler.load_state_dict(states[index])
        for group, rate in rates:
            group["lr"] = rate

    def _open_data(self, open_data: Call) -> None:
        loader, epoch_loop, saved = self._loop._combined_loader, self._loop.epoch_loop, self._saved
        iterator = loader._iterator
        if not (saved and saved["reuses_iterator"]):
            open_data()
        self._reuses_iterator = loader._iterator is iterator
        self._saved, self._in_epoch = None, True
        progress, fetcher = epoch_loop.batch_progress, self._loop._data_fetcher
        fetcher.fetched -= progress.current.ready
        if saved and saved["progress"]:
            progress.load_state_dict(saved["progress"])
            self._share_out(len(saved["ranks"]))
            if self._saved_loaders:
                loader._load_state_dicts(self._saved_loaders)
                iter(fetcher)
        # Also for a checkpoint with no place of ours, whose epoch Lightning would end early, after repeated rows.
        if loader._state_dicts() or progress.is_last_batch:
            fetcher.fetched += progress.current.ready
        else:
            for _ in range(progress.current.ready):
                next(fetcher, None)
        if saved:
            self._restore_metrics()
        if saved and saved["progress"]:
            self._set_random_state(self._own.get("now"))

    def _share_out(self, ranks_before: int) -> None:
        """On another number of ranks, each has another number of batches behind it."""
        trainer, current = self._trainer, self._loop.epoch_loop.batch_progress.current
        if ranks_before != trainer.world_size:
            done = min(current.ready * ranks_before // trainer.world_size, trainer.num_training_batches - 1)
            done -= done % trainer.accumulate_grad_batches
            current.ready = current.started = current.processed = current.completed = done

    def _take_batch(self, take: Call) -> None:
        if self._trainer.global_step != self._step:  # else gradients are being accumulated, and a checkpoint has none
            self._step = self._trainer.global_step
            self._between(False)
        take()
        for key in self._sums.keys() & self._running_sums().keys() if self._sums else ():
            running = self._running_sums()[key]
            for name, total in self._on_device(self._sums.pop(key)).items():
                extreme = running.meta.is_max_reduction or running.meta.is_min_reduction
                setattr(
                    running, name, (running.meta.reduce_fx if extreme else torch.add)(getattr(running, name), total)
                )

    def _forget_restart(self) -> None:
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
            loop._restart_stage = "none"

    def _running_sums(self) -> State:
        """Of what `self.log` averages over the epoch."""
        logged = self._loop.epoch_loop._results.items()
        return {key: each for key, each in logged if each.is_tensor and each.meta.on_epoch and not each.has_reset}

    def _metrics(self) -> State:
        return {name: each for name, each in self._trainer.lightning_module.named_modules() if isinstance(each, Metric)}

    def _restore_metrics(self) -> None:
        self._sums = dict(self._own.get("sums", {}))
        for name, metric in self._metrics().items():
            for key, total in self._on_device(self._own.get("metrics", {}).get(name, {})).items():
                setattr(metric, key, total)

    def _on_device(self, values: State) -> State:
        device = self._trainer.strategy.root_device
        return dict(apply_to_collection(values, torch.Tensor, lambda tensor: tensor.to(device)))

    def _generators(self) -> list[torch.Generator]:
        loaders = self._loop._combined_loader.flattened if self._loop._combined_loader is not None else []
        batch_samplers = [getattr(each, "batch_sampler", None) for each in loaders]
        samplers = [getattr(each, "sampler", None) for each in [*loaders, *batch_samplers]]
        found = [getattr(each, "generator", None) for each in [*loaders, *samplers]]
        return [each for each in found if isinstance(each, torch.Generator)]

    def _random_state(self) -> State:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy := sys.modules.get("numpy"):
            kind, keys, *rest = numpy.random.get_state()
            state["numpy"] = (kind, torch.tensor(keys.tolist()), *rest)
        if (device := self._trainer.strategy.root_device).type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(device)
        return dict(state, generators=[each.get_state() for each in self._generators()])

    def _set_random_state(self, state: State | None) -> None:
        if not state:
            return
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "numpy" in state:
            kind, keys, *rest = state["numpy"]
            sys.modules["numpy"].random.set_state((kind, keys.tolist(), *rest))
        if (device := self._trainer.strategy.root_device).type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], device)
        for generator, saved in zip(self._generators(), state["generators"]):  # noqa: B905 - for Python 3.8
            generator.set_state(saved)


def _totals(metric: Any) -> State:
    return {name: getattr(metric, name) for name in metric._defaults}
