"""Writing a circuit by hand. A part that is used twice is shared, with its parameters."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tractax.circuits.algebra.operands import circuit_of
from tractax.circuits.circuit import Circuit
from tractax.circuits.model import bank_numbers, log_weights
from tractax.circuits.structures.assembly import Assembly, Node
from tractax.circuits.structures.wiring import named
from tractax.core.arrays import AnyArray, is_traced
from tractax.core.errors import EvidenceError, ModelError, listing
from tractax.core.evidence import UNOBSERVED, is_known
from tractax.core.labels import state_index
from tractax.core.recursion import Recursion, memoised
from tractax.core.variables import Declaration, Domain, Name
from tractax.expfam.families.coins import Bernoulli
from tractax.expfam.families.dice import Categorical
from tractax.expfam.family import Family


@dataclasses.dataclass(frozen=True, eq=False)
class Indicator:
    """One if the variable is in this state, and otherwise zero."""

    variable: Name
    state: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """A distribution of one variable: a single member of a family of single numbers.

    `Categorical` and `Bernoulli` are for a categorical variable. Any other makes it numeric.
    """

    variable: Name
    distribution: Family

    def __post_init__(self) -> None:
        own = self.distribution
        if not isinstance(own, Family) or own.batch_shape or own.event_shape != ():
            raise ModelError(
                f"the leaf of {self.variable!r} needs one distribution of a single number, such as "
                f"tx.expfam.Normal(0, 1), not {own!r}"
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Product:
    children: Iterable[Part]

    def __post_init__(self) -> None:
        object.__setattr__(self, "children", _parts(self.children, "Product"))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sum:
    """A weighted sum. The weights may be traced, and by default are equal."""

    children: Iterable[Part]
    weights: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "children", _parts(self.children, "Sum"))


Part = Indicator | Leaf | Product | Sum


def _parts(children: Any, kind: str) -> tuple[Part, ...]:
    parts = tuple(children) if isinstance(children, Iterable) else ()
    if not parts or not all(isinstance(part, Part) for part in parts):
        odd = next((part for part in parts if not isinstance(part, Part)), children)
        raise ModelError(f"a {kind} takes a list of leaves, products and sums, not {odd!r}")
    return parts


def build(root: Part, variables: Declaration | None = None, *, normalised: bool = True) -> Circuit:
    """The circuit below `root`, in time linear in its size. Weights of zero become structure.

    Args:
        variables: As for a network, with `float` for a numeric one. By default they come in the
            order in which the leaves do, with the states that those have. A whole
            number is the index of a state.
        normalised: Whether the weights of each sum add up to one, and are kept so while they are
            learned. Otherwise they are any that are not negative, and by default one.
    """
    leaves = _leaves_below(_parts([root], "circuit")[0])
    assembly = Assembly(_domain(leaves, variables))
    domain, families, taken = assembly.domain, [], [0]
    weights: list[Any] = [np.zeros(0)]

    def summed(children: list[Node], logs: AnyArray) -> Node:
        if is_known(logs):
            live = np.asarray(logs) > -np.inf
            children, logs = (
                [c for c, own in zip(children, live, strict=True) if own],
                np.asarray(logs)[live],
            )
        if normalised and len(children) == 1:
            return children[0]
        weights.append(logs)
        taken.append(taken[-1] + len(logs))
        return assembly.sum(children, range(*taken[-2:]))

    def made(part: Any) -> Recursion[Node]:
        if isinstance(part, Product | Sum):
            children = []
            for child in part.children:
                children.append((yield (child,)))
            if isinstance(part, Product):
                return assembly.product(children)
            scope = assembly.scopes[next((c for c in children if c is not None), assembly.one)]
            try:
                return summed(children, log_weights(part.weights, len(children), normalised))
            except ModelError as error:
                raise ModelError(f"in a sum over {named(domain, scope)}, {error}") from None
        index = domain.index(part.variable)
        if isinstance(part, Indicator):
            return assembly.leaf(index, _state(domain, index, part.state))
        if (logs := _log_table(part.distribution)) is None:
            families.append(
                jax.tree.map(
                    lambda x: x[None] if is_traced(x) else np.asarray(x)[None], part.distribution
                )
            )
            return assembly.leaf(index, len(families) - 1)
        return summed([assembly.leaf(index, state) for state in range(len(logs))], logs)

    top = memoised(made)(root)
    derived = assembly.finished(top, normalised=normalised, banks=bank_numbers(families))
    return circuit_of(derived, (jnp if is_traced(weights) else np).concatenate(weights), families)


def _log_table(distribution: Any) -> AnyArray | None:
    """The log probabilities of a categorical leaf."""
    if not isinstance(distribution, Categorical | Bernoulli):
        return None
    numpy: Any = jnp if is_traced(distribution) else np
    logits = numpy.asarray(distribution.logits)
    if isinstance(distribution, Bernoulli):
        return -numpy.logaddexp(0, numpy.stack([logits, -logits]))
    return logits - (jax.nn.logsumexp if numpy is jnp else np.logaddexp.reduce)(logits)


def _state(domain: Domain, index: int, state: Any) -> int:
    try:
        if (found := state_index(domain.variable(index), state)) == UNOBSERVED:
            raise EvidenceError(f"{domain.name(index)!r}: {state!r} is a gap")
    except EvidenceError as error:
        raise ModelError(f"an indicator of {error}") from None
    return found


def _leaves_below(root: Part) -> list[Indicator | Leaf]:
    leaves, seen, waiting = [], set(), [root]
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            if isinstance(part, Product | Sum):
                waiting += list(part.children)[::-1]
            else:
                leaves.append(part)
    return leaves


def _domain(leaves: list[Indicator | Leaf], variables: Any) -> Domain:
    sizes: dict[Indicator | Leaf, int] = {
        leaf: 0 if (logs := _log_table(leaf.distribution)) is None else len(logs)
        for leaf in leaves
        if isinstance(leaf, Leaf)
    }
    if variables is None:
        states: dict[str, list] = {}
        for leaf in leaves:
            states.setdefault(str(leaf.variable), []).extend(
                [leaf.state] if isinstance(leaf, Indicator) else []
            )
        counts = {str(leaf.variable): size for leaf, size in sizes.items()}
        variables = {name: _states(own, counts.get(name)) for name, own in states.items()}
        if set(variables) == set(map(str, range(len(variables)))):
            variables = {str(n): variables[str(n)] for n in range(len(variables))}
    if isinstance(variables, Mapping):
        numeric = {str(name) for name, own in variables.items() if own is float}
        domain = Domain.declare(
            {name: () if own is float else own for name, own in variables.items()}, numeric
        )
    else:
        domain = Domain.declare(variables)
    for leaf in leaves:
        declared = int(domain.cardinalities[domain.index(leaf.variable)])
        if sizes.get(leaf, declared or 1) != declared:
            kind = (
                "an indicator"
                if isinstance(leaf, Indicator)
                else f"a {leaf.distribution._name} leaf"
            )
            takes = f"has {declared} states" if declared else "is numeric"
            raise ModelError(f"{leaf.variable!r} {takes}, which {kind} of it does not fit")
    return domain


def _states(indicated: list, size: int | None) -> Any:
    """A variable's declaration, from its indicators' states and the size of its other leaves."""
    if all(isinstance(state, int | np.integer) for state in indicated):
        return max(2, 1 + max(map(int, indicated))) if size is None else size or float
    if size:
        raise ModelError(
            f"the order of the states {listing(indicated, 3)} matters to a leaf; pass variables="
        )
    return list(dict.fromkeys(map(str, indicated)))
