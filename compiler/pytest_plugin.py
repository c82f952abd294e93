"""Compiling and checking models in pytest."""
