"""Rigs that tests share."""
