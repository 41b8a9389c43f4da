"""Bayesian networks from tables: their parameters, scores and searches."""
