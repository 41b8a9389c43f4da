"""Expressions in blocks, and their expectations."""
