"""Learning-rate schedules, as pure functions of the step."""

import math

from paceline.spec import ScheduleSpec

COSINE_FLOOR = 1 / 50


def rate_factor(schedule: ScheduleSpec, step: int, total_steps: int) -> float:
    """The share of the peak rate that step number `step`, from 0, uses."""
    warmup = schedule.warmup_steps or round(schedule.warmup_fraction * total_steps)
    if step < warmup:
        return (step + 1) / warmup
    if schedule.kind == "constant":
        return 1.0
    done = (step - warmup) / (total_steps - warmup)
    return COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * done)) / 2
