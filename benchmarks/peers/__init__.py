"""Transom beside other servers."""
