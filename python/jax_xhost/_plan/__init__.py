"""From shardings and indices to pieces. Pure and cached."""
