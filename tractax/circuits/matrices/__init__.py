"""Running `Regions` in matrix products, when evidence on tables is hard.

program     the partitions as index arrays
arithmetic  a partition in plain floats, and in logarithms
passes      the loops up and down
stages      groups of independent partitions, for accelerators
wide        the loops over those
parts       what the leaves add to the totals
kernels     what they compute for a tile of rows
"""
