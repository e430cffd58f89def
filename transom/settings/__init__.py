"""Flags, and the limits that follow from them."""
