"""The code that runs in the fork server and in the ranks. It has no credentials, and talks only by pipes."""
