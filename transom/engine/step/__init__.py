"""A step's inputs, its draft tokens, and its recording as a graph."""
