"""A tiny model of each family and of each kind of input, and what a user does with its checkpoint.

Paths are relative to the current folder, so that no checkpoint remembers where it was made.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from paceline_trainers import load, train

ARRAYS, PIXELS, TABLE, IMAGES = "./data/arrays.npz", "./data/pixels.npz", "./data/table.csv", "./data/images"
CODE, INSTANCE = "./data/theirs.py", "./data/round.vrp"
AWKWARD, TEXTS, CHATS, SCRIPTS = "./data/awkward.csv", "./data/texts.csv", "./data/chats.jsonl", "./data/scripts"
BERT, LLAMA = "./data/bert", "./data/llama"
ROWS = 60

MLP, CNN = {"name": "mlp", "hidden": [8]}, {"name": "cnn", "channels": [4], "hidden": [8]}
STEADY = {"name": "AdamW", "lr": 0.01, "args": {"eps": 0.01}}
"""With the usual epsilon, Adam blows a gradient of mere rounding up to a whole step, and CPUs would disagree."""


def _spec(kind, data, more=None, **trainer):
    spec = {"trainer": {"kind": kind, **trainer}, "epochs": 1, "batch_size": 20, "chunk_size": 10, "optimizer": STEADY}
    spec |= {"resources": {"accelerator": "cpu"}} | ({"data": {"train": data}} if data else {})
    return spec | (more or {})


def _agent(method, discrete):
    world = {"environment": "theirs:Drift", "environment_args": {"discrete": discrete}, "max_episode_steps": 5}
    sizes = {"collectors": 2, "collect_steps": 1, "steps_per_epoch": 16, "warmup_steps": 6, "buffer_size": 12}
    sizes |= {"critic_steps": 1, "validation_episodes": 2} | ({} if method == "dqn" else {"policy_steps": 1})
    return _spec("off_policy", None, {"code": CODE}, method=method, network=MLP, **world, **sizes)


def _router(method, **more):
    network = {"width": 8, "layers": 1, "heads": 2, "feed_forward": 8}
    sizes = {"customers": 5, "capacity": 20, "instances_per_epoch": 40, "validation_instances": 4}
    return _spec("routing", None, method=method, network=network, **sizes, **more)


def _encoder(kind, method, **more):
    return _spec(kind, ARRAYS, method=method, network=MLP, width=4, probe_labels=2, **more)


def _table(target):
    return {"data": {"train": TABLE, "target": target}}


def _lora(kind, data, base):
    more = {"optimizer": STEADY | {"lr": 0.05}}
    return _spec(kind, data, more, network={"pretrained": base, "lora": {"rank": 2}})


SPECS = {
    "arrays": _spec("supervised", ARRAYS, {"ema_decay": 0.5, "early_stopping": {"patience": 3}}, network=MLP),
    "table": _spec("supervised", TABLE, _table("weather"), network=MLP | {"dropout": 0.2}),
    "regression": _spec("supervised", TABLE, _table("rentals") | {"schedule": "plateau"}, network=MLP),
    "images": _spec("supervised", IMAGES, network=CNN),
    "resnet": _spec("supervised", PIXELS, network={"name": "resnet", "channels": [4], "blocks": 1}),
    "vae": _spec("vae", PIXELS, network=CNN, latent=2, conditional=True),
    "table-vae": _spec("vae", TABLE, network=MLP, latent=2),
    "gan": _spec("gan", ARRAYS, network=MLP, latent=2),
    "wgan_gp": _spec("gan", PIXELS, network=CNN, latent=2, method="wgan_gp", critic_steps=2),
    "vae_gan": _spec("vae_gan", ARRAYS, network=MLP, latent=2),
    "contrastive_divergence": _spec("energy", ARRAYS, network=MLP, langevin_steps=2, buffer_size=30),
    "score_matching": _spec("energy", ARRAYS, network=MLP, method="score_matching", langevin_steps=2, levels=3),
    "moco": _encoder("contrastive", "moco", projection=4, queue_size=30),
    **{name: _encoder("contrastive", name, projection=4) for name in ("simclr", "byol", "simsiam", "barlow")},
    **{name: _encoder("multiview", name) for name in ("mib", "infomax", "dvib")},
    **{name: _agent(name, discrete=name in ("dqn", "crr")) for name in ("dqn", "sac", "awr", "awac", "crr")},
    "pomo": _router("pomo"),
    "dynamic_attention": _router("dynamic_attention", baseline_instances=10),
    "own-network": _spec("supervised", ARRAYS, {"code": CODE}, network={"factory": "theirs:Leisurely"}),
    "own-trainer": _spec("custom", ARRAYS, {"code": CODE}, factory="theirs:Averaged", args={"decay": 0.5}),
    "own-dataset": _spec(
        "supervised",
        ARRAYS,
        {"code": CODE, "data": {"train": ARRAYS, "dataset": {"factory": "theirs:Points", "args": {"scale": 2}}}},
        network=MLP,
    ),
    "awkward-table": _spec("supervised", AWKWARD, {"data": {"train": AWKWARD, "target": "region"}}, network=MLP),
    "lora-text": _lora("supervised", TEXTS, BERT),
    "lora-chat": _lora("language_model", CHATS, LLAMA),
}


def write_data():
    random = np.random.default_rng(0)
    Path("data").mkdir()
    shutil.copy(Path(__file__).with_name("code") / "theirs.py", CODE)
    labels = np.arange(ROWS) % 3
    np.savez(ARRAYS, x=(random.normal(size=(ROWS, 4)) + labels[:, None]).astype(np.float32), y=labels)
    pixels = (random.integers(0, 4, (ROWS, 8, 8, 3)) * 30 + 60 * labels[:, None, None, None]).astype(np.uint8)
    np.savez(PIXELS, x=pixels[..., 0], y=labels)
    lines = ["day,district,degrees,weather,rentals"]
    for row, label in enumerate(labels):
        weather = ("sun", "rain", "grêle")[label]
        Path(IMAGES, weather).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row]).save(Path(IMAGES, weather, f"{row}.png"))
        degrees = f"{random.normal(20 - 5 * label):.1f}" if row % 11 else ""
        day, district = np.datetime64("2025-01-01") + 5 * row, ("north", "south")[row % 2]
        lines.append(f"{day},{district},{degrees},{weather},{random.normal(90 - 20 * label, 5):.2f}")
    Path(TABLE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    places = [f"{node} {x} {y}" for node, (x, y) in enumerate(random.integers(0, 1000, (6, 2)), 1)]
    demands = [f"{node} {node - 1}" for node in range(1, 7)]
    head = ["NAME : round", "TYPE : CVRP", "DIMENSION : 6", "EDGE_WEIGHT_TYPE : EUC_2D", "CAPACITY : 9"]
    sections = ["NODE_COORD_SECTION", *places, "DEMAND_SECTION", *demands, "DEPOT_SECTION", "1", "-1", "EOF"]
    Path(INSTANCE).write_text("\n".join(head + sections) + "\n")
    _write_awkward_table(random)
    _write_pretrained()
    Path(SCRIPTS).mkdir()
    for name in ("walk.py", "count.sh"):
        shutil.copy(Path(__file__).with_name("code") / name, SCRIPTS)


def _write_awkward_table(random):
    """Its columns and rows can be read and split in more than one way, and a stored job must keep to its own."""
    lines = ["patient_id,date,born,dose,share,note,region"]
    for row in range(ROWS):
        region, born = ("EU", "APAC", "LATAM")[row // 3 % 3], f"{13 + row % 15}/06/{40 + row}"
        dose, share = f"{random.integers(1, 900)} {('g', 'kg')[row % 2]}", f"{random.integers(1, 99)}%"
        note = " ".join(random.choice(["the", "parcel", "came", "late", "again", "and", "was", "wet"], 9))
        lines += [f"P{row // 3},{45000 + row},{born},{dose},{share},{note},{region}"] * (1 if row % 5 else 2)
    Path(AWKWARD).write_text("\n".join(lines) + "\n")


def _write_pretrained():
    from tests.trainers.pretrained import tiny  # which imports transformers, and only recording needs it

    tiny.build("bert", BERT)
    tiny.build("llama", LLAMA)
    tiny.texts(Path(TEXTS), ROWS)
    tiny.chats(Path(CHATS), ROWS)


def uses(spec, folder):
    """What the checkpoint in `folder` predicts, draws or solves, as JSON."""
    kind, base = spec["trainer"]["kind"], spec["trainer"].get("network", {}).get("pretrained")
    model = load(folder, trust_code=True, base=base)
    if kind == "language_model":
        # Only the first words: an untrained model soon comes to a near tie, which another CPU decides otherwise.
        rows = [{"messages": [{"role": "user", "content": text}]} for text in ("the red door", "a house is blue")]
        return {"completions": [str(text)[:12] for text in model.predict(rows)]}
    if kind == "routing":
        solution = model.solve(INSTANCE)
        # Routes of equal cost may come in any order, and be driven either way round.
        return {"cost": solution.cost, "routes": sorted(sorted(map(int, route)) for route in solution.routes)}
    if kind == "off_policy":
        return {"actions": model.predict([[-2, 1], [-0.5, -1], [0.5, 0], [2, 1]]).tolist()}
    results = {}
    if kind != "gan":
        results["predictions"] = {name: each[:8].tolist() for name, each in model.report(spec["data"]["train"]).items()}
    if kind in ("vae", "gan", "vae_gan", "energy"):
        samples = model.sample(2, seed=7)
        if samples.dtype == np.uint8:
            results["pixels"] = samples.tolist()
        else:
            results["samples"] = (
                [samples[name].tolist() for name in ("district", "rentals")]
                if samples.dtype.names
                else samples.tolist()
            )
    return results


def second_epoch(spec, out):
    """Resume the training in `out`, and give the metrics of its next epoch."""
    train(spec | {"epochs": 2}, out, resume=True)
    manifest = json.loads(Path(out, "latest", "manifest.json").read_text())
    return {name: manifest[name] for name in ("epoch", "step", "metrics")}
