"""What runs next, and both sides of a hand-over. No tensors, no I/O, and an injected clock."""
