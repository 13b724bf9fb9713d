"""Writes rentals.csv beside this file: made-up daily bicycle rentals, with dates, categories and gaps."""

import csv
import math
import random
from datetime import date, timedelta
from pathlib import Path

chance = random.Random(0)
with Path(__file__).with_name("rentals.csv").open("w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["id", "day", "weather", "temperature", "holiday", "rentals"])
    for number in range(1000):
        day = date(2023, 1, 1) + timedelta(days=number)
        weather = chance.choices(["sun", "cloud", "rain"], [5, 3, 2])[0]
        temperature = 11 - 10 * math.cos(2 * math.pi * number / 365.25) + chance.gauss(0, 3)
        holiday = chance.random() < 0.04
        rentals = 300 + 12 * temperature - 150 * (weather == "rain") + 90 * (day.weekday() > 4 or holiday)
        measured = "" if chance.random() < 0.03 else f"{temperature:.1f}"
        writer.writerow(
            [number + 1, day, weather, measured, "yes" if holiday else "no", round(chance.gauss(rentals, 20))]
        )
