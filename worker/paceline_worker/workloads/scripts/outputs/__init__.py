"""The files that a script writes, and which of their states become checkpoints."""
