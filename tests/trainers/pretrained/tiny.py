"""Tiny pretrained models, made from configs, with data that they can learn, and a way to train them with no service."""

import json
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from paceline.formats import pretrained
from paceline.formats.files.local import LocalSpec, local_files
from paceline.formats.files.ranged import PlainFiles
from paceline_trainers.data.cache import Location
from paceline_trainers.jobs import train_job
from tests.trainers.ranks import Recorder, new_folder

COLOURS = ["red", "green", "blue"]
FILLERS = ["the", "a", "very", "old", "small", "house", "door", "was", "is", "painted", "today", "again"]
SPECIAL = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
"""It adds the start token, as the tokenizer also does, and it closes a turn with a token that is not the end token."""
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}


def sentences(count, seed=0):
    """Of 2 to 12 words, each with the one colour that it names."""
    chance = random.Random(seed)
    for row in range(count):
        words = chance.choices(FILLERS, k=chance.randint(1, 11))
        words.insert(chance.randint(0, len(words)), colour := COLOURS[row % 3])
        yield " ".join(words), colour


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": each} for at, each in enumerate(contents)]


def lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chats(path, count):
    """The answers differ in length, and each also occurs in its question."""
    return lines(
        path, ({"messages": chat(text, " ".join([c] * (1 + COLOURS.index(c))))} for text, c in sentences(count))
    )


def texts(path, count):
    path.write_text("text,label\n" + "".join(f"{text},{colour}\n" for text, colour in sentences(count)))
    return path


def pictures(folder, count):
    """Of mixed sizes, in a folder for the channel that is the brightest."""
    chance = np.random.default_rng(0)
    for row in range(count):
        pixels = chance.integers(0, 120, (*chance.integers(20, 60, 2), 3), dtype=np.uint8)
        pixels[..., row % 3] += 120
        (folder / COLOURS[row % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / COLOURS[row % 3] / f"{row}.{'jpg' if row % 2 else 'png'}")
    return folder


def byte_tokenizer(adds_start):
    """It has no padding token, so that the end token pads."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([text for text, _ in sentences(200)] + ["\n\n", "\n\n"], trainer)
    if adds_start:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.TokenizersBackend(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def build(kind, folder, seed=0, **more):
    torch.manual_seed(seed)
    if kind == "llama":
        reader = byte_tokenizer(adds_start=True)
        reader.chat_template = TEMPLATE
        ids = {"vocab_size": len(reader), "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 128}
        config = transformers.LlamaConfig(**SIZES, **ids, tie_word_embeddings=True, initializer_range=0.2, **more)
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    elif kind == "gpt2":
        reader = byte_tokenizer(adds_start=False)
        ids = {"vocab_size": len(reader), "bos_token_id": 0, "eos_token_id": 1}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, n_positions=64, **ids)
        )
    elif kind == "bert":
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *COLOURS, *FILLERS]
        reader = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
        config = transformers.BertConfig(**SIZES, vocab_size=len(words), initializer_range=0.1, **more)
        model = (transformers.BertForSequenceClassification if more else transformers.BertModel)(config)
    else:
        sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
        reader = transformers.BitImageProcessorPil(**sizes, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.25, 0.3])
        model = (
            transformers.Dinov2Model(
                transformers.Dinov2Config(**SIZES, image_size=16, patch_size=8, hidden_dropout_prob=0.1)
            )
            if kind == "dinov2"
            else transformers.ResNetModel(transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]))
        )
    model.save_pretrained(folder)
    reader.save_pretrained(folder)
    return folder


def spec_of(kind, model, train, network=None, data=None, trainer=None, **more):
    section = {"kind": kind, "network": {"pretrained": Path(model), **(network or {})}, **(trainer or {})}
    return {"trainer": section, "data": {"train": Path(train), **(data or {})}, "epochs": 1, "batch_size": 10} | more


def tune(spec, folder, group=None, resume=None, stop_at=None):
    local, out = LocalSpec(spec), Path(tempfile.mkdtemp(dir=folder))
    locations = {role: Location(paths[0].name, out / role, local_files(paths)) for role, paths in local.paths.items()}
    model = local.paths["base"][0].parent
    locations["base"] = Location(model.name, out / "base", locations["base"].files)
    recorder = Recorder(stop_at, job := local.validated())
    if job.data.stream is True:
        ranged = PlainFiles(locations["train"].files, folder / "blocks")
        locations["train"] = Location("train", folder / "streamed", ranged=ranged)
    warm = job.warm_start and Path(job.warm_start.job)
    train_job(job, locations, new_folder(group, folder), resume=resume, warm_start=warm, group=group, reporter=recorder)
    for saved in recorder.saved if not (group and group.rank) else ():
        pretrained.link(saved.folder, model)
    return recorder


def tune_each(group, specs, folder):
    return [tune(spec, folder, group) for spec in specs]
