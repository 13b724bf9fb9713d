"""The `paceline` command. It imports the API, the worker and torch only for the commands that need them."""
