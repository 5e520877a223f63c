"""Giving a model 8-bit weights."""
