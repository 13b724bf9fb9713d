"""Starts real servers and Paceline's own processes, for the tests and the benchmarks."""
