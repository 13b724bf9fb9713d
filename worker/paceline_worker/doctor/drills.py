"""The small jobs that `paceline doctor --train` trains: at least one for each family, from files that it makes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from paceline.spec.trainers import kinds

Json = dict[str, Any]

DIGITS = {"train": "builtin:digits"}
WORDS = ["<pad>", "<unknown>", "<end>", "user", "assistant", "red", "green", "blue", "the", "old", "door", "is"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {{ turn.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WIDTH = 32

OWN_TRAINER = """
import math

from torch import nn

from paceline_trainers import Losses, Part, Trainer


class Plain(Trainer):
    def __init__(self, data):
        layers = [nn.Flatten(), nn.Linear(math.prod(data.shape), 64), nn.ReLU(), nn.Dropout(0.1)]
        self.network = nn.Sequential(*layers, nn.Linear(64, data.outputs))
        self.parts = {"model": Part(self.network)}

    def step(self, run):
        run.update(lambda chunk: Losses(model=self.evaluate(chunk)["loss"].mean()), run.draw())

    def evaluate(self, batch):
        return {"loss": nn.functional.cross_entropy(self.network(batch.inputs), batch.targets, reduction="none")}
"""


def drills(folder: Path) -> dict[str, Json]:
    """Specs by name, each without its `chunk_size`. A family of another package gets its defaults and the digits."""
    (code := folder / "plain.py").write_text(OWN_TRAINER)
    small, model, chats = {"hidden": [32]}, _language_model(folder / "model"), {"train": _chats(folder)}
    lora, full = {"pretrained": model, "lora": {"dropout": 0.1}}, {"pretrained": model, "lora": False}
    pictures = {"name": "cnn", "channels": [8], "hidden": [32]}
    agent = {"environment": "Pendulum-v1", "max_episode_steps": 20, "validation_episodes": 2, "network": small}
    agent |= {"collectors": 2, "collect_steps": 1, "warmup_steps": 8, "steps_per_epoch": 32}
    agent |= {"critic_steps": 1, "policy_steps": 1}
    router = {"method": "pomo", "customers": 5, "capacity": 20, "instances_per_epoch": 1024, "validation_instances": 16}
    router |= {"network": {"width": WIDTH, "layers": 1, "heads": 2, "feed_forward": WIDTH}}
    built_in = {
        "supervised": _spec("supervised", {"train": "builtin:diabetes"}, {"network": small}, 12, batch_size=32),
        "supervised/resnet": _spec(
            "supervised", DIGITS, {"network": {"name": "resnet", "channels": [8], "blocks": 1}}, 4, shard_optimizer=True
        ),
        "language_model/lora": _spec("language_model", chats, {"network": lora}, 3, batch_size=16),
        "language_model/fsdp": _spec("language_model", chats, {"network": full}, 2, 16, shard_weights=True),
        "vae": _spec("vae", DIGITS, {"network": pictures}, 3),
        "gan": _spec("gan", DIGITS, {"network": pictures}, 2),
        "vae_gan": _spec("vae_gan", DIGITS, {"network": pictures}, 2),
        "energy": _spec("energy", DIGITS, {"network": {"name": "mlp", **small}, "langevin_steps": 3}, 3),
        "contrastive": _spec("contrastive", DIGITS, {"network": {"name": "mlp", **small}}, 3),
        "multiview": _spec("multiview", DIGITS, {"network": {"name": "mlp", **small}}, 3),
        "off_policy": _spec("off_policy", {}, agent, 4),
        "routing": _spec("routing", {}, router, 3),
        "custom": _spec("custom", DIGITS, {"factory": "plain:Plain"}, 10, code=code),
    }
    covered = {spec["trainer"]["kind"] for spec in built_in.values()}
    return built_in | {kind: _spec(kind, DIGITS, {}, 3) for kind in kinds() if kind not in covered}


def _spec(kind: str, data: Json, options: Json, epochs: int, batch_size: int = 64, **more: Any) -> Json:
    spec = {"trainer": {"kind": kind, **options}, "epochs": epochs, "batch_size": batch_size, "compile": False}
    return spec | ({"data": data} if data else {}) | more


def _chats(folder: Path) -> Path:
    chance, path = np.random.default_rng(0), folder / "chats.jsonl"
    with path.open("w") as file:
        for row in range(240):
            colour = WORDS[5 + row % 3]
            question = " ".join([*chance.choice(WORDS[8:], 4 + row % 5), colour])
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": colour}]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def _language_model(folder: Path) -> Path:
    """A random Llama of one layer. Its files are written directly, as importing transformers takes seconds."""
    folder.mkdir()
    chance, layer = np.random.default_rng(0), "model.layers.0"
    squares = [
        *(f"self_attn.{each}_proj" for each in "qkvo"),
        *(f"mlp.{each}_proj" for each in ("gate", "up", "down")),
    ]
    rows = {"model.embed_tokens": len(WORDS), "lm_head": len(WORDS)} | {f"{layer}.{each}": WIDTH for each in squares}
    weights = {name: chance.normal(0, 0.2, (count, WIDTH)) for name, count in rows.items()}
    for name in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        weights[name] = np.ones(WIDTH)
    tensors = {f"{name}.weight": each.astype(np.float32) for name, each in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config: Json = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": len(WORDS)}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}
    vocabulary = {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": WORDS[1]}
    tokens = {"pad_token": WORDS[0], "unk_token": WORDS[1], "eos_token": WORDS[2], "chat_template": TEMPLATE}
    files = {
        "config.json": config,
        "tokenizer.json": {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": vocabulary},
        "tokenizer_config.json": {"tokenizer_class": "TokenizersBackend", **tokens},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
