"""The backends, which borrow sources and claim destinations."""
