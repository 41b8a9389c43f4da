"""The structure of a circuit that was written or learned, and not compiled from a graph.

choices     numeric variables, as choices among their leaves
wiring      a circuit node by node
assembly    a wiring in the making
regions     a circuit in vectors of nodes, joined by matrices
unrolling   any circuit as a wiring
pairing     two circuits walked side by side
properties  smoothness, decomposability, determinism and compatibility
plans       a structure as a plan for the tape
"""
