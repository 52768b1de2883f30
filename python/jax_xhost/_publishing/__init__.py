"""Publishing versions of a tree to subscribers that come and go."""
