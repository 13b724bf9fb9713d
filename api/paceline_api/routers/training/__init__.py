"""Jobs and sweeps: starting them, following them, and what they make."""
