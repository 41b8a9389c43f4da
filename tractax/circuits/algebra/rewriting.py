"""The same function in another form: node by node, smooth, or normalised."""

import math
from functools import lru_cache

import numpy as np

from tractax.circuits.algebra.operands import Model, Shape, circuit_of, operand
from tractax.circuits.circuit import Circuit
from tractax.circuits.structures.assembly import Assembly, Derived, Node
from tractax.circuits.structures.properties import not_decomposable
from tractax.circuits.structures.regions import Regions
from tractax.circuits.structures.unrolling import unrolled
from tractax.circuits.structures.wiring import LEAF, PRODUCT, Wiring
from tractax.core.arrays import is_traced
from tractax.core.bitsets import scope_of
from tractax.core.errors import ModelError, QueryError


@lru_cache(maxsize=8)
def wiring_of(shape: Shape) -> Derived:
    assembly, own = Assembly(shape.domain), shape.structure
    normalised = isinstance(own, Wiring | Regions) and own.normalised
    root = unrolled(own, assembly)
    return assembly.finished(
        root, normalised=normalised, deterministic=shape.deterministic, banks=shape.banks
    )


def node_by_node(model: Model, purpose: str) -> Circuit:
    own = operand(model, purpose)
    return circuit_of(wiring_of(own.shape), own.weights, own.families)


def smooth(circuit: Circuit) -> Circuit:
    """A smooth circuit that gives every joint state the same weight.

    A term that lacks a variable is multiplied by the sum of its indicators. That adds weight, so
    the result is not normalised. The size grows by at most the log of the number of variables.

    Raises:
        MissingProperty: If it is not decomposable, or a term lacks a numeric variable.
    """
    own = operand(circuit, None)
    if not isinstance(circuit, Circuit) or circuit.smooth:
        return circuit
    return circuit_of(smoothed(own.shape), own.weights, own.families)


@lru_cache(maxsize=8)
def smoothed(shape: Shape) -> Derived:
    if flaw := not_decomposable(shape.structure):
        raise flaw.error("smoothing")
    assembly = Assembly(shape.domain)
    root, made = unrolled(shape.structure, assembly), {}
    for node in [] if root is None else assembly.below(root):
        children = [made[child] for child in assembly.children[node]]
        if assembly.kinds[node] != PRODUCT:
            children = [assembly.padded(child, assembly.scopes[node]) for child in children]
        made[node] = node if assembly.kinds[node] == LEAF else assembly.like(node, children)
    root = assembly.padded(made.get(root), scope_of(range(len(shape.domain))))
    return assembly.finished(root, deterministic=shape.deterministic, banks=shape.banks)


def normalise(model: Model) -> Circuit:
    """The same distribution, as a circuit in which the weights of every sum add up to one.

    A logic circuit becomes the uniform distribution over its models, with weights to learn. It runs
    on the host, in time linear in the circuit.
    """
    own = operand(model, "normalising")
    if isinstance(model, Circuit) and getattr(model.structure, "normalised", False):
        return model
    if is_traced(own.weights):
        raise QueryError("a circuit is normalised on the host; do it outside jit, vmap and grad")
    assembly, given, weights = Assembly(own.shape.domain), np.asarray(own.weights).tolist(), []
    root = unrolled(own.shape.structure, assembly)
    made: dict[Node, Node] = {}
    log_totals: dict[int, float] = {}
    for node in [] if root is None else assembly.below(root):
        children, kind = assembly.children[node], assembly.kinds[node]
        terms = [log_totals[child] for child in children]
        if kind in (LEAF, PRODUCT):
            log_totals[node] = sum(terms)
            made[node] = node if kind == LEAF else assembly.product(map(made.get, children))
            continue
        if node in assembly.sources:
            terms = [x + given[at] for x, at in zip(terms, assembly.sources[node], strict=True)]
        total = log_totals[node] = float(np.logaddexp.reduce(terms))
        live = [
            (made[c], x - total) for c, x in zip(children, terms, strict=True) if x != -math.inf
        ]
        sources = range(len(weights), len(weights) + len(live)) if len(live) > 1 else None
        made[node] = assembly.sum([child for child, _ in live], sources)
        weights += [weight for _, weight in live]
    if made.get(root) is None:
        raise ModelError("this circuit gives every state zero, so it is no distribution")
    flags = {"normalised": True, "deterministic": own.shape.deterministic}
    derived = assembly.finished(made[root], banks=own.shape.banks, **flags)
    return circuit_of(derived, np.array(weights), own.families)
