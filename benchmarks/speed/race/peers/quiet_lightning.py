"""A Lightning trainer with no bar, logger or checkpoint, as its guide to speed advises."""

import lightning

from benchmarks.speed.race.peers.contest import Clock

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
QUIET |= {"num_sanity_val_steps": 0, "max_epochs": 10_000, "accelerator": "cpu", "devices": 1}


class Timed(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.clock = Clock().start()

    def on_train_epoch_end(self, trainer, module):
        if self.clock.time_is_up():
            self.clock.report(module)
            trainer.should_stop = True
