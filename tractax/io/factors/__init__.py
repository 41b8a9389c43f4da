"""Formats of factor graphs, whose variables are numbered."""
