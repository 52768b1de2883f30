"""Errors, settings, and what we use of JAX's internals."""
