"""Sweeps. Optuna suggests, the database holds the trials, and each trial is ordinary jobs."""
