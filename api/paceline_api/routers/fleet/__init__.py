"""The machines, and the service's own health."""
