"""Optimizers, schedules, averages of the weights, and the learning-rate finder."""
