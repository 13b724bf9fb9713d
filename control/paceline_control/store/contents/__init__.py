"""The rows that stand for objects: datasets, code, models and checkpoints."""
