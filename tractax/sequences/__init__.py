"""Chains whose programs do not grow with their length. The models are in `tx.models`."""

from tractax.sequences.evidence import Sequences
from tractax.sequences.model import Belief, BestPath, StepMarginals
from tractax.sequences.particles import Particles, particle_filter
from tractax.sequences.verbs import filtered, forecast, pair_marginals, simulate, start, update

__all__ = [
    "Belief",
    "BestPath",
    "Particles",
    "Sequences",
    "StepMarginals",
    "filtered",
    "forecast",
    "pair_marginals",
    "particle_filter",
    "simulate",
    "start",
    "update",
]
