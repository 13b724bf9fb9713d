"""Says when two ranks are ready for their first step, under torchrun or as a Ray job."""

import os
import time

import torch
from torch import distributed  # noqa: TID251


def get_ready(prepare):
    model = prepare(torch.nn.Linear(13, 3))
    torch.optim.AdamW(model.parameters(), fused=True)
    if distributed.get_rank() == 0:
        print(f'result {{"at": {time.time()}}}', flush=True)


if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    get_ready(torch.nn.parallel.DistributedDataParallel)
    distributed.destroy_process_group()
else:
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer, prepare_model

    TorchTrainer(lambda: get_ready(prepare_model), scaling_config=ScalingConfig(num_workers=2)).fit()
