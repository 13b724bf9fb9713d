"""The control plane: the store, the scheduler, sweeps, object storage and the broker. It never imports torch."""
