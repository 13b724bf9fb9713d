"""The worker. Torch is imported only in the fork server, `runtime.server`, and in the ranks that it forks."""
