"""How each server is started, and the settings that can be its best on some processor."""
