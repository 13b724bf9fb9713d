"""Which rows are held out for validation."""
