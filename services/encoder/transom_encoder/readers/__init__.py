"""Readers: the confined child processes in which users' files are parsed and decoded."""
