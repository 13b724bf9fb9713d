"""Gives a job its datasets: where they lie, as a copy, or a range at a time."""
