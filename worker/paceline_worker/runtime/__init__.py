"""What a job's processes run in: the fork server, the sandbox, and its packages."""
