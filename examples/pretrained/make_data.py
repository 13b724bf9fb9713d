"""Writes made-up data into the folder `data` beside this file: support tickets, pictures of shapes, and orders."""

import csv
import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

OPENINGS = ["Hello,", "Urgent:", "Since yesterday", "Once again", "Please help,"]
TROUBLES = {
    "billing": ["I was charged twice", "the invoice is wrong", "my refund has not come", "my card was declined"],
    "access": ["I cannot sign in", "my password is rejected", "the account is locked", "no reset link arrives"],
    "delivery": ["my parcel is late", "the box came damaged", "the courier never rang", "tracking shows nothing"],
}
SIDES = {"triangle": 3, "square": 4, "circle": 60}
NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivan", "Julia", "Kofi", "Lena"]
ITEMS = ["lamps", "chairs", "pens", "towels", "plates", "candles", "books", "clocks", "mugs", "ropes"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Tokyo", "Dublin", "Madrid", "Boston", "Delhi", "Vienna"]
REQUESTS = [
    "{name} wants {count} {item} sent to {city}.",
    "Please ship {count} {item} to {name} in {city}.",
    "Hello, this is {name} from {city}. I would like to order {count} {item}, as soon as you can.",
    "To {city}: {count} {item}, for {name}.",
]


def write_tickets(path):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["message", "team"])
        for team, troubles in TROUBLES.items():
            writer.writerows([" ".join(words), team] for words in itertools.product(OPENINGS, troubles))


def write_shapes(folder, chance):
    for (shape, sides), number in itertools.product(SIDES.items(), range(20)):
        image = Image.new("RGB", (160, 120), tuple(chance.randint(170, 255) for _ in range(3)))
        circle = (chance.randint(50, 110), chance.randint(45, 75), chance.randint(25, 42))
        colour = tuple(chance.randint(0, 130) for _ in range(3))
        ImageDraw.Draw(image).regular_polygon(circle, sides, chance.randint(0, 359), colour)
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.png")


def orders(count, chance):
    """Pairs of a request and its answer. No two are for the same order."""
    for name, number, item, city in chance.sample(list(itertools.product(NAMES, range(2, 60), ITEMS, CITIES)), count):
        request = chance.choice(REQUESTS).format(name=name, count=number, item=item, city=city)
        yield request, f"ORDER | {item} | {number} | {name} | {city}"


def write_chats(path, pairs):
    with path.open("w") as file:
        for request, answer in pairs:
            messages = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


if __name__ == "__main__":
    (data := Path(__file__).with_name("data")).mkdir(exist_ok=True)
    write_tickets(data / "tickets.csv")
    write_shapes(data / "shapes", random.Random(0))
    pairs = list(orders(340, random.Random(0)))
    write_chats(data / "orders.jsonl", pairs[:240])
    write_chats(data / "new-orders.jsonl", pairs[240:])
