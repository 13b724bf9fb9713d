from pythae.data.datasets import BaseDataset
from pythae.models import VAE, VAEConfig
from pythae.trainers import BaseTrainer, BaseTrainerConfig

from benchmarks.speed.race.peers.contest import OPTIONS, Clock, images


def dataset(split):
    pixels, labels = images(split)
    return BaseDataset((pixels - pixels.min()) / (pixels.max() - pixels.min()), labels)


model = VAE(VAEConfig(input_dim=(1, 28, 28), latent_dim=16, reconstruction_loss="bce"))
sizes = {"per_device_train_batch_size": 128, "per_device_eval_batch_size": 128}
config = BaseTrainerConfig(output_dir=OPTIONS.data, learning_rate=5e-4, no_cuda=True, **sizes)
trainer = BaseTrainer(model, dataset("train"), dataset("validation"), config)
trainer.prepare_training()
clock, over = Clock().start(), False
while not over:
    trainer.train_step(clock.epochs + 1)
    trainer.eval_step(clock.epochs + 1)
    over = clock.time_is_up()
clock.report(model)
