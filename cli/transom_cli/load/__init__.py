"""Workloads, and accounts of how they fared. `transom bench` and `transom plan` share them."""
