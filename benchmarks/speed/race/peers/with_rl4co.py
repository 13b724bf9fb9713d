from rl4co.envs import CVRPEnv
from rl4co.models import POMO
from rl4co.utils import RL4COTrainer

from benchmarks.speed.race.peers.contest import OPTIONS
from benchmarks.speed.race.peers.quiet_lightning import QUIET, Timed

ours = OPTIONS.trainer
model = POMO(
    CVRPEnv(generator_params={"num_loc": ours["customers"]}, check_solution=False),
    policy_kwargs={"num_encoder_layers": 3, "use_graph_context": True},
    num_augment=1,
    batch_size=OPTIONS.batch_size,
    train_data_size=ours["instances_per_epoch"],
    val_data_size=ours["validation_instances"],
    test_data_size=1,
    optimizer_kwargs={"lr": 1e-3},
)
fp32 = {"precision": "32-true", "matmul_precision": "highest"}
RL4COTrainer(callbacks=[Timed()], gradient_clip_val=1.0, **fp32, **QUIET).fit(model)
