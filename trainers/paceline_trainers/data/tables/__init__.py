"""From a table's cells to a network's inputs."""
