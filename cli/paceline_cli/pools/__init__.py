"""The process of `paceline pool`, and the backends through which it starts workers."""
