"""Moves KV between processes."""
