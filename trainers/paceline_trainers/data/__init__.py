"""From a dataset's files to the sources that the engine draws from."""
