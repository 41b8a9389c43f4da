"""The evaluator: a plan as a tape of equal steps, which one loop runs in any semiring.

format     what a tape is
schedule   the layers and derivatives that a goal needs
waves      the order in which they are made
wires      the same for a circuit that is given node by node
writer     contractions cut into steps
pages      reuse of the buffer
run        the loop
descend    the walk back from the root that picks one joint state
"""
