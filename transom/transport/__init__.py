"""Moves KV and embeddings between processes, and KV to and from the store."""
