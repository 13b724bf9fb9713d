"""The compiled step: traces a chunk's work, and runs it as one kernel."""
