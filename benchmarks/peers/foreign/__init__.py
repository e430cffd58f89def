"""Scripts that run in a peer's own environment, so they import nothing of Transom."""
