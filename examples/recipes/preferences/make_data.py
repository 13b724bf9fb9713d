"""Writes made-up orders into the folder `data` beside this file.

Most of the answers to imitate end with a pleasantry. The preferences are for the bare line, and the test expects that.
"""

import itertools
import json
import random
from pathlib import Path

SYSTEM = {"role": "system", "content": "Take the order."}
ITEMS = ["lamps", "chairs", "pens", "towels", "plates", "candles", "books", "clocks", "mugs", "ropes"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Tokyo", "Dublin", "Madrid", "Boston", "Delhi", "Vienna"]
REQUESTS = ["Send {} {} to {}.", "I need {} {} in {}.", "Can you ship {} {} to {}?"]
PLEASANTRY = ". Thank you!"


def orders(count, chance):
    """Pairs of a prompt and its bare answer. No two are for the same order."""
    for number, item, city in chance.sample(list(itertools.product(range(2, 10), ITEMS, CITIES)), count):
        request = {"role": "user", "content": chance.choice(REQUESTS).format(number, item, city)}
        yield [SYSTEM, request], f"{city} | {item} | {number}"


def says(text):
    return [{"role": "assistant", "content": text}]


def write(folder):
    chance = random.Random(0)
    rows = list(orders(176, chance))
    files = {
        "answers": [{"messages": ask + says(line + PLEASANTRY * (chance.random() < 0.8))} for ask, line in rows[:96]],
        "pairs": [
            {"prompt": ask, "chosen": says(line), "rejected": says(line + PLEASANTRY)} for ask, line in rows[96:128]
        ],
        "test": [{"messages": ask + says(line)} for ask, line in rows[128:]],
    }
    folder.mkdir(exist_ok=True)
    for name, records in files.items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))


if __name__ == "__main__":
    write(Path(__file__).with_name("data"))
