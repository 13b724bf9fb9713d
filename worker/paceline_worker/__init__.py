"""The worker. Only `paceline_worker.ranks`, which runs in the fork server and its children, imports torch."""
