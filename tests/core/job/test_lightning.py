"""A Lightning script that is stopped or killed ends as it does with no job around it."""

import json
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests.harness.processes import free_port

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
BARE = QUIET | {"logger": False, "enable_checkpointing": False}
ROWS = 5


class Noisy(Dataset):
    def __init__(self, rows=ROWS):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return row, torch.rand(()) + random.random() + np.random.rand()


class Stream(IterableDataset):
    def __iter__(self):
        return ((row, torch.tensor(0.5)) for row in range(ROWS))


class Bookmarked:
    """A loader that keeps its own place, and cannot be read twice."""

    place = 0

    def __len__(self):
        return ROWS

    def __iter__(self):
        self.place %= ROWS
        while self.place < ROWS:
            self.place += 1
            yield torch.tensor([self.place - 1]), torch.ones(1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.fixture(scope="module")
def pl():
    import lightning.pytorch

    return lightning.pytorch


@pytest.fixture
def callback(pl):
    from paceline.job.lightning import PacelineCallback

    return PacelineCallback


@pytest.fixture
def model(pl, seen):
    import torchmetrics

    class Model(pl.LightningModule):
        def __init__(self, target=1.0, scores=(3, 2, 1, 4, 5, 0, 0, 0)):
            super().__init__()
            self.weight, self.mean = torch.nn.Parameter(torch.randn(3)), torchmetrics.MeanMetric()
            self.target, self.scores, self.lr = target, scores, 0.05

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch

        def training_step(self, batch, index):
            seen.append((self.target, self.current_epoch, int(batch[0])))
            noise = torch.randn(3) * self.scale + batch[0] + batch[1]
            loss = ((self.weight - self.target - 0.01 * noise) ** 2).mean()
            self.log("train_loss", loss, on_epoch=True, batch_size=1)
            self.mean(loss.detach())
            self.log("train_mean", self.mean, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, batch, index):
            self.log("val_loss", self.scores[self.current_epoch] + 0.01 * torch.rand(()), batch_size=1)

        def test_step(self, batch, index):
            self.log("test_weight", self.weight.sum(), batch_size=1)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, mode="max")
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train_loss_epoch"}}

    return Model


def ending(trainer):
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    return trainer.lightning_module.weight.tolist(), trainer.global_step, logged


LOADERS = {
    "plain": lambda: DataLoader(Noisy()),
    "shuffled": lambda: DataLoader(Noisy(), shuffle=True),
    "with a generator": lambda: DataLoader(Noisy(), shuffle=True, generator=torch.Generator().manual_seed(3)),
    "with a worker": lambda: DataLoader(Noisy(), shuffle=True, num_workers=1),
    "of no length": lambda: DataLoader(Stream()),
    "bookmarked": Bookmarked,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "options"),
    [
        *((name, {}) for name in LOADERS),
        ("shuffled", {"accumulate_grad_batches": 2}),
        ("shuffled", {"max_steps": 8}),
        ("shuffled", {"val_check_interval": 2}),
        ("shuffled", {"reload_dataloaders_every_n_epochs": 1}),
    ],
    ids=str,
)
def test_stopped_after_every_step_it_trains_each_row_once_to_the_same_bits(
    attempts, pl, callback, model, seen, loader, options
):
    def script():
        pl.seed_everything(0)
        trainer = pl.Trainer(**BARE, max_epochs=2, callbacks=[callback()], **options)
        trainer.fit(model(), LOADERS[loader](), DataLoader(Noisy(1)))
        return ending(trainer), torch.rand(()).item()

    expected, rows = attempts.outside(script), seen.copy()
    seen.clear()
    assert attempts.run_to_end(script, stop_at=1) == expected
    assert seen == rows
    assert len(attempts.saves) == expected[0][1]


def test_a_script_with_no_seed_goes_on_in_the_order_that_it_began(attempts, pl, callback, model, seen):
    def script():
        trainer = pl.Trainer(**BARE, max_epochs=2, callbacks=[callback()], limit_val_batches=0)
        trainer.fit(model(), LOADERS["with a worker"]())
        return True

    attempts.run_to_end(script, stop_at=3)
    assert sorted(seen) == [(1.0, epoch, row) for epoch in range(2) for row in range(ROWS)]


@pytest.mark.parametrize("folder", ["the logger's", "the output", "../models"])
def test_stopped_on_each_epochs_last_step_it_stops_early_with_the_same_best_model(
    attempts, pl, callback, model, folder
):
    def script():
        pl.seed_everything(0)
        dirpath = {"the logger's": None, "the output": os.environ.get("PACELINE_OUTPUT", ".")}.get(folder, folder)
        best = pl.callbacks.ModelCheckpoint(dirpath, monitor="val_loss", save_top_k=2)
        callbacks = [callback(), best, pl.callbacks.EarlyStopping("val_loss", patience=2)]
        trainer = pl.Trainer(**QUIET, max_epochs=8, callbacks=callbacks, logger=pl.loggers.CSVLogger("logs"))
        trainer.fit(model(), LOADERS["shuffled"](), DataLoader(Noisy(1)))
        last = ending(trainer)
        tested = trainer.test(dataloaders=DataLoader(Noisy(1)), ckpt_path="best", verbose=False)
        assert Path(best.best_model_path).exists()
        kept = sorted(path.name for path in Path(best.dirpath).glob("epoch*"))
        return last, tested, Path(best.best_model_path).name, kept

    expected = attempts.outside(script)
    assert (expected[0][1], expected[2]) == (5 * ROWS, "epoch=2-step=15.ckpt")
    assert attempts.run_to_end(script, stop_at=ROWS) == expected


@pytest.mark.parametrize("fault", [{}, {"kill_at": 13, "save_always": True}, {"stop_at": 5}], ids=str)
def test_each_fold_trains_once_and_the_code_after_it_sees_its_weights(attempts, pl, callback, model, seen, fault):
    def script():
        pl.seed_everything(0)
        shared, endings = callback(), []
        for target in (1.0, 5.0, 9.0):
            trainer = pl.Trainer(**BARE, max_epochs=2, callbacks=[shared], log_every_n_steps=1)
            trainer.fit(module := model(target), LOADERS["shuffled"](), DataLoader(Noisy(1)))
            endings.append((ending(trainer), trainer.test(module, DataLoader(Noisy(1)), verbose=False)))
        return endings

    expected, rows = attempts.outside(script), seen.copy()
    seen.clear()
    assert attempts.run_to_end(script, **fault) == expected
    assert list(dict.fromkeys(seen)) == rows
    assert len(seen) - len(rows) == (2 if "kill_at" in fault else 0)  # each kill loses the step that it came in
    assert attempts.steps() == sorted(attempts.steps())
    assert (attempts.steps()[-1], max(each["epoch"] or 0 for each in attempts.reports)) == (30, 6)
    assert attempts.trainings == [1 + (step - 1) // 10 for step in attempts.saves]
    files = sorted((attempts.stored / "output").glob("*.ckpt"))
    assert [path.name for path in files] == ["fit-1.ckpt", "fit-2.ckpt", "last.ckpt"]
    stored = [torch.load(path, weights_only=True)["state_dict"]["weight"].tolist() for path in files]
    assert stored == [each[0][0] for each in expected]


def test_one_trainer_may_find_a_rate_and_then_fit_twice(attempts, pl, callback, model):
    def script():
        pl.seed_everything(0)
        module, loader = model(), LOADERS["shuffled"]()
        trainer = pl.Trainer(**BARE, max_epochs=1, callbacks=[callback()], limit_val_batches=0)
        pl.tuner.Tuner(trainer).lr_find(module, loader, num_training=4, update_attr=False)
        trainer.fit(module, loader)
        first = ending(trainer)
        trainer.fit_loop.max_epochs, module.target = 3, 4.0
        trainer.fit(module, loader)
        return first, ending(trainer)

    expected = attempts.outside(script)
    assert attempts.run_to_end(script, stop_at=3) == expected
    assert attempts.saves == sorted(attempts.saves)
    assert attempts.saves[-1] == expected[1][1]


def test_named_folds_resume_though_the_script_skips_those_that_are_done(attempts, pl, callback, model, seen):
    def script():
        for target in (1.0, 5.0):
            if not (done := Path(f"done-{target}")).exists():
                trainer = pl.Trainer(**BARE, max_epochs=1, callbacks=[callback(name=str(target))], limit_val_batches=0)
                trainer.fit(model(target), LOADERS["plain"]())
                done.touch()
        return True

    attempts.run_to_end(script, stop_at=7)
    assert seen == [(target, 0, row) for target in (1.0, 5.0) for row in range(ROWS)]


def test_a_finished_fit_goes_on_if_it_is_given_more_epochs(attempts, pl, callback, model):
    def script(epochs):
        pl.seed_everything(0)
        trainer = pl.Trainer(**BARE, max_epochs=epochs, callbacks=[callback()], limit_val_batches=0)
        trainer.fit(model(), LOADERS["shuffled"]())
        return ending(trainer)

    expected = attempts.outside(lambda: script(3))
    attempts.run(lambda: script(1))
    assert attempts.run(lambda: script(3)) == expected


@pytest.mark.parametrize(
    ("hook", "step"), [("on_train_batch_end", ROWS + 2), ("on_train_epoch_end", ROWS), ("on_train_end", 3 * ROWS)]
)
def test_a_checkpoint_as_0_2_0_saved_it_goes_on_with_the_next_row(attempts, pl, callback, model, seen, hook, step):
    def save(_, trainer, *__):
        if trainer.global_step == step:
            trainer.save_checkpoint(attempts.stored / "output" / "last.ckpt")
            raise SystemExit

    def script(each):
        pl.Trainer(**BARE, max_epochs=3, callbacks=[each], limit_val_batches=0).fit(module, LOADERS["plain"]())

    module = model()
    attempts.run(lambda: script(type("Released", (pl.Callback,), {hook: save})()))
    attempts.run(lambda: script(callback()))
    assert seen == [(1.0, epoch, row) for epoch in range(3) for row in range(ROWS)]


def test_two_ranks_each_go_on_with_their_own_rows_and_noise(attempts, pl, callback, model, seen, tmp_path):
    def rank(number, port):
        os.environ.update(LOCAL_RANK=str(number), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.manual_seed(number), random.seed(number), np.random.seed(number)
        options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, "limit_val_batches": 0}
        trainer = pl.Trainer(**BARE, max_epochs=2, callbacks=[callback()], **options)
        module = model()
        module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.05, momentum=0.5)
        try:
            trainer.fit(module, DataLoader(Noisy(12), shuffle=True))
            (tmp_path / f"ending-{number}").write_text(json.dumps(ending(trainer)))
        finally:
            with (tmp_path / f"rows-{number}").open("a") as rows:
                rows.writelines(f"{each}\n" for each in seen)

    def script():
        port = free_port()
        ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(each, port)) for each in range(2)]
        [each.start() for each in ranks], [each.join(100) for each in ranks], [each.kill() for each in ranks]
        assert [each.exitcode for each in ranks] == [0, 0]
        if not (tmp_path / "ending-0").exists():
            return None
        files = [tmp_path / f"{name}-{each}" for name in ("ending", "rows") for each in range(2)]
        return [(path.read_text(), path.unlink()) for path in files]

    expected = attempts.outside(script)
    assert attempts.run_to_end(script, stop_at=2) == expected
    assert next(attempts.numbers) > 3
