"""The path of a call: `start`, `Transfer` and the session."""
