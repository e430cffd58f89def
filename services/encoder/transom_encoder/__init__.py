"""The encoder: fetches, decodes and encodes media, and leases the embeddings to workers."""
