"""Learning circuits.

methods    EM from flows, and gradient descent
leaves     numeric leaves from weighted values
layered    structures in vectors and matrices: hidden trees, random trees, images
trees      the Chow-Liu tree, and the deterministic circuits that splitting makes of it
slicing    LearnSPN
resizing   pruning and growing
automatic  `learn_circuit`
"""
