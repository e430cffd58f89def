"""The GPU back end: paged attention and RoPE with the KV write, in Triton."""
