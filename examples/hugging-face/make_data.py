"""Writes tickets.csv beside this file: support tickets made from templates, each with the team that it is for."""

import csv
import itertools
from pathlib import Path

OPENINGS = ["Hello,", "Urgent:", "Since yesterday", "Once again", "Please help,", "This morning"]
TROUBLES = {
    "billing": ["I was charged twice", "the invoice is wrong", "my refund has not come", "my card was declined"],
    "access": ["I cannot sign in", "my password is rejected", "the account is locked", "no reset link arrives"],
    "delivery": ["my parcel is late", "the box came damaged", "the courier never rang", "tracking shows nothing"],
}
CLOSINGS = ["", "and nobody answers", "so what now?", "which is the second time"]

with Path(__file__).with_name("tickets.csv").open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["text", "team"])
    for team, troubles in TROUBLES.items():
        writer.writerows([" ".join(words).strip(), team] for words in itertools.product(OPENINGS, troubles, CLOSINGS))
