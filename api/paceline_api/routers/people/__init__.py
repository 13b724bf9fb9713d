"""Users and projects, and what they keep and use."""
