"""Pytrees as plain data: paths, leaves and their descriptions."""
