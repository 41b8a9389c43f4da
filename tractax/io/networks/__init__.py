"""Formats of Bayesian networks. Each reader fills a `Draft`, and each writer reads a `Listing`."""
