"""Users and projects, with their limits, secrets and notifications."""
