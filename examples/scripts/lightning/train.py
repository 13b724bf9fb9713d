"""A Lightning script. The callback is all that it knows of Paceline."""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline.job.lightning import PacelineCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=20)
epochs = parser.parse_args().epochs

lightning.seed_everything(0)
pixels, labels = load_digits(return_X_y=True)
pixels, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
train = DataLoader(TensorDataset(pixels[:1500], labels[:1500]), batch_size=25, shuffle=True)
validation = DataLoader(TensorDataset(pixels[1500:], labels[1500:]), batch_size=100)

trainer = lightning.Trainer(max_epochs=epochs, logger=False, enable_checkpointing=False, callbacks=[PacelineCallback()])
trainer.fit(Classifier(), train, validation)
