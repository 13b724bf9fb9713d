import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed.race.peers.contest import images, network
from benchmarks.speed.race.peers.quiet_lightning import QUIET, Timed


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        outputs, targets = self.network(batch[0]), batch[1]
        accuracy = (outputs.argmax(1) == targets).float().mean()
        self.log_dict({"val/loss": cross_entropy(outputs, targets), "val/accuracy": accuracy})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.002, fused=True)


loaders = (DataLoader(TensorDataset(*images(split)), 128, split == "train") for split in ("train", "validation"))
lightning.Trainer(callbacks=[Timed()], **QUIET).fit(Classifier(), *loaders)
