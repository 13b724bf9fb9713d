"""The `trainer` section of each built-in family."""
