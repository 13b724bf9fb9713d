"""Holds a job to its memory, processes, cores and disk: with cgroups where the worker has them, and with a watchdog."""
