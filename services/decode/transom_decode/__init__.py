"""Pulls KV from prefill workers and generates."""
