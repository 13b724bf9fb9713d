"""Curves from a script that knows nothing of Paceline: the scalars in the TensorBoard event files that it writes."""
