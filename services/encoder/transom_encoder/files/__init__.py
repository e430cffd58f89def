"""Reads images, video and sound as people send them. It needs no torch."""
