"""Reads a dataset where it lies, a block at a time, in an order that depends only on the data and the seed."""
