"""The rows that compare speeds. Each side trains whole epochs, with their validation, for the track's seconds."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.setting import spread
from benchmarks.speed.race import slow_rows
from benchmarks.speed.race.track import Track
from tests.harness.results import result_of


@dataclass(frozen=True)
class Race:
    spec: dict
    targets: dict
    """For each peer's module, the ratio to reach."""
    per_epoch: int = 60_000
    unit: str = "rows"
    write: Callable = Track.write_images

    @property
    def ranks(self):
        return self.spec.get("resources", {}).get("devices", 1)

    def __call__(self, name, track, turns, changes):
        spec = {"schedule": "constant", "precision": "fp32", "compile": False} | self.spec | changes
        if self.unit == "rows":
            spec["data"] = self.write(track, self.per_epoch) | spec.get("data", {})
        resolved = track.client.dry_run(spec)
        spec |= {key: resolved[key] for key in ("data", "code") if key in spec}
        options = {key: resolved[key] for key in ("trainer", "precision", "batch_size")}
        options |= {"network": resolved["trainer"]["network"], "ranks": resolved["resources"]["devices"]}
        options["device"] = track.client.workers()[0]["accelerator"]
        options |= {"workers": resolved["data"].get("workers")}
        if options["workers"]:
            loaded = (
                spec | {"epochs": 0.2, "data": spec["data"] | {"workers": each}} for each in (0, options["workers"])
            )
            alone, helped = (track.ours(each, result_of)["result"] for each in loaded)
            assert alone == helped, "the workers changed the bits"

        # This also decodes the data into the worker's cache, and compiles the step into it.
        trial = track.ours(spec | {"epochs": 2})
        seconds_an_epoch, jobs, theirs = trial["epochs"][-1]["seconds"], [], {}
        while len(jobs) < turns:
            job = track.ours(spec | {"epochs": math.ceil(1.15 * track.seconds / seconds_an_epoch)})
            seconds_an_epoch = job["seconds"] / job["spec"]["epochs"]
            if job["seconds"] >= track.seconds:
                jobs.append(job | {"rate": self.per_epoch / seconds_an_epoch})
                for module in self.targets:
                    theirs.setdefault(module, []).append(track.theirs(module, **options))

        last, ours = jobs[-1], [job["rate"] for job in jobs]
        shares = ", ".join(
            f"{phase} {each / last['seconds']:.1%}" for phase, each in last["progress"]["seconds"].items()
        )
        print(f"{name}: {self.unit}/s {spread(ours, 0)}; {last['parameters']:,} parameters; {shares}")
        print(f"  threads a rank: {last['threads']}, and {track.threads} for the others")
        if spec["compile"]:
            eager = track.ours(spec | {"epochs": math.ceil(last["spec"]["epochs"] / 3), "compile": False})
            with_it, without = (statistics.median(each["seconds"] for each in job["epochs"]) for job in (last, eager))
            steps = last["epochs"][0]["step"] * trial["compiling"] / (without - with_it)
            repaid = f"{steps:,.0f} steps repay that" if steps > 0 else "that is never repaid"
            costs = f"compiling took {trial['compiling']:.1f} s cold and {last['compiling']:.1f} s warm"
            print(f"  {without / with_it:.2f} times as fast as eager; {costs}; {repaid}")
        for module, runs in theirs.items():
            rates = [self.per_epoch * run["epochs"] / run["seconds"] for run in runs]
            print(f"  {module}: {spread(rates, 0)}; {runs[0]['parameters']:,} parameters")
            yield f"{name} / {module}", [a / b for a, b in zip(ours, rates, strict=True)], self.targets[module], 1


def classifier(network, **more):
    return {"trainer": {"kind": "supervised", "network": network}, **more}


def agent(method, environment, batch_size, **steps):
    trainer = {"kind": "off_policy", "method": method, "environment": environment, "network": {"hidden": [256, 256]}}
    return {
        "trainer": trainer | {"collectors": 1, "warmup_steps": 0, "return_steps": 1, **steps},
        "batch_size": batch_size,
    }


def pomo(batch_size, steps):
    sizes = {"instances_per_epoch": batch_size * steps, "validation_instances": batch_size * steps // 10}
    return {"trainer": {"kind": "routing", "method": "pomo", **sizes}, "batch_size": batch_size}


MLP, CNN, TWO = {"name": "mlp", "hidden": [256, 128]}, {"name": "cnn"}, {"devices": 2}
RESNET_18 = {"name": "resnet", "channels": [64, 128, 256, 512], "blocks": 2}
VAE = {"kind": "vae", "network": {"name": "mlp", "hidden": [512]}, "latent": 16, "likelihood": "bernoulli"}
SAC = agent("sac", "Pendulum-v1", 256, collect_steps=1, critic_steps=1, policy_steps=1, steps_per_epoch=1000)
DQN = agent("dqn", "CartPole-v1", 64, collect_steps=256, critic_steps=128, steps_per_epoch=5120)
SLOW_ROWS = {"dataset": {"factory": "slow_rows:SlowRows"}, "workers": 4}
COMPILED = {"compile": True}
TABULAR = classifier("tabular", batch_size=128, early_stopping=False, ema_decay=None)
"""The bare loop neither stops early nor averages its weights."""

BF16_ROWS = 20_000 if "bf16" in Path("/proc/cpuinfo").read_text() else 3840
"""A processor that has no instructions for it takes over ten times as long."""

ON_A_CPU = {
    "mlp": Race(classifier(MLP) | COMPILED, {"bare": 1.05, "with_lightning": 1.8}),
    "table": Race(TABULAR | COMPILED, {"bare": 1.4}, 20_000, write=Track.write_table),
    "cnn": Race(classifier(CNN) | COMPILED, {"bare": 1.0}, 20_000),
    "cnn-bf16": Race(classifier(CNN, precision="bf16") | COMPILED, {"bare": 1.0}, BF16_ROWS),
    "mlp-2-ranks": Race(classifier(MLP, resources=TWO) | COMPILED, {"bare": 1.1}),
    "slow-rows": Race(classifier(MLP, data=SLOW_ROWS, code=slow_rows.__file__), {"bare_loader": 1.0}, 7680),
    "cnn-2-ranks": Race(classifier(CNN, resources=TWO) | COMPILED, {"bare": 1.0}, 20_000),
    "vae": Race({"trainer": VAE} | COMPILED, {"with_pythae": 1.4}),
    "sac": Race(SAC | COMPILED, {"with_sb3": 1.5}, 1000, "steps"),
    "dqn": Race(DQN | COMPILED, {"with_sb3": 2}, 5120, "steps"),
    "pomo": Race(pomo(32, 40), {"with_rl4co": 1.2}, 1280, "instances"),
}
ON_A_GPU = {
    "gpu-mlp": Race(classifier(MLP) | COMPILED, {"bare": 2}),
    "gpu-resnet-18": Race(classifier(RESNET_18, precision="bf16") | COMPILED, {"bare": 1.0}),
    "gpu-pomo": Race(pomo(256, 40), {"bare_pomo": 0.97}, 10_240, "instances"),
}
