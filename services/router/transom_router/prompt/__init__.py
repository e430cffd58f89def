"""From a checked request to token ids and sampling settings."""
