"""Inference in models made of blocks: passes over the rows, and the loops around them."""
