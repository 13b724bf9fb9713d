"""Placement. `plan` decides, and `rounds` applies its decisions to the database."""
