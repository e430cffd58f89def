"""Answers and stream events, in each API's shape."""
