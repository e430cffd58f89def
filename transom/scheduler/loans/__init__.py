"""One worker reads a conversation's cached pages from another."""
