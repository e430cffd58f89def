"""Checks and times Transom on a GPU, in four stages: see docs/gpu.md."""
