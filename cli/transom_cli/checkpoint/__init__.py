"""Small MiMo checkpoints with seeded random weights, laid out as Xiaomi publishes the real ones."""
