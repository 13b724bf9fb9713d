"""Adds up gradients over ranks, in one order whatever their number."""
