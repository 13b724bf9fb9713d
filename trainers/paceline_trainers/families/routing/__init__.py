"""Capacitated vehicle routing."""
