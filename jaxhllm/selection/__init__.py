"""Choosing lam and terms from the data."""
