"""Quality runs and timings. Run each from the repository's root: `python -m benchmarks.NAME`."""
