"""Circuits from circuits. Structures are made on the host and cached; weights may be traced.

operands   any model as a structure with its numbers, and back
rewriting  one circuit in another form
mixture    weighted sums of circuits
product    the product of two, and the divergence that it gives
formulas   logical formulas and counts
tally      a circuit split by the value of a formula or a count
"""
