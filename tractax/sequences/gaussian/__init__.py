"""The one recursion for linear-Gaussian chains."""
