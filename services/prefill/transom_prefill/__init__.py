"""Runs prompts and leases their pages to decoders."""
