"""Chooses workers for each sequence, and moves it when one is lost."""
