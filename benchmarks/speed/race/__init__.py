"""Paceline against hand-tuned loops and other libraries, on the same work, in turns."""
