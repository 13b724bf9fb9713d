"""Workers that join with a token."""
