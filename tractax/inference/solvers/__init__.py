"""Most probable states from SciPy's combinatorial solvers, on the host."""
