"""Checks and times Transom on a GPU, in four stages: see docs/development/gpu-check.md."""
