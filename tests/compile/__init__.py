"""The compile check: `make test-compile`. check.py explains it."""
