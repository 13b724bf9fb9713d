"""Turns the data of a job's figures into pictures and tables."""
