"""Bayesian updates in closed form."""
