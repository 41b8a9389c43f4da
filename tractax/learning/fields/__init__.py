"""Markov networks from tables: their potentials, and which variables they join."""
