"""Finds workers, and keeps a link open to each."""
