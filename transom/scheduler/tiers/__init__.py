"""KV in device memory, host memory and the store, and its moves between them."""
