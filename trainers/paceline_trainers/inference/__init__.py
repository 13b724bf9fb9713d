"""Loads a checkpoint, predicts with it, and exports it."""
