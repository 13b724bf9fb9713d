"""The control plane: all that a worker may ask of the service. Arguments and results are plain data."""
