"""The public API: templates, tokens, placement and streaming."""
