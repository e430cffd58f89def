"""`transom connect`: coding agents, set up for a running server."""
