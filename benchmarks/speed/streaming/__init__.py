"""Streaming, measured."""
