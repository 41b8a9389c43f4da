"""Running `Regions` in matrix products, a partition at a time, when evidence on tables is hard.

program     the partitions as index arrays
arithmetic  a partition in plain floats, and in logarithms
passes      the loops up and down
kernels     what they compute for a tile of rows
"""
