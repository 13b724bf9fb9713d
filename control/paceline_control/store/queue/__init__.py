"""Jobs and sweeps: their states, their attempts, and what those report."""
