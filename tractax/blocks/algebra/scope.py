"""Where a factor is evaluated: beliefs, some rows of data, and an axis for each gate.

A *gate* is a latent categorical variable that selects among parameters. The factor is evaluated at
each of its states, and then averaged. An expression has the axes `[*gates, rows, *shape]`, and a
factor `[*gates, *plate, rows]`, since a CPU vectorises the last. Any of them may have length one.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.expfam.numerics.basics import Floats


def forked(key: PRNGKeyArray, name: str) -> PRNGKeyArray:
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


class Gate(NamedTuple):
    """Attributes:
    selector: An expression with a `choice`.
    after: How many axes follow the selector's own plate.
    """

    selector: Any
    after: int


@dataclasses.dataclass(frozen=True)
class Scope:
    """Attributes:
    values: A belief for each latent block, and an array for each column.
    weights: How much each row counts.
    key: For the terms that are estimated by draws.
    draws: Whether every latent variable is drawn, and none averaged over.
    predicts: Whether global parameters are integrated out of the likelihood, not its logarithm.
    complete: Whether the data is known to have no gaps.
    """

    values: Mapping[str, Any]
    weights: Float[Array, " rows"]
    key: PRNGKeyArray
    draws: bool = False
    predicts: bool = False
    complete: bool = False
    gates: tuple[Gate, ...] = ()

    def but(self, **changes: Any) -> Scope:
        return dataclasses.replace(self, **changes)

    def forked(self, name: str) -> Scope:
        """With random numbers of its own."""
        return self.but(key=forked(self.key, name))

    def believing(self, beliefs: Mapping[str, Any]) -> Scope:
        return self.but(values={**self.values, **beliefs})

    @property
    def lead(self) -> int:
        """How many axes an expression has before its own."""
        return len(self.gates) + 1

    def axis_of(self, selector: Any) -> int:
        return [gate.selector.text for gate in self.gates].index(selector.text)

    def widened(self, tree: Any, more: int) -> Any:
        """An expression, with further axes in front of its own."""
        return jax.tree.map(lambda x: jnp.expand_dims(x, range(self.lead, self.lead + more)), tree)

    def laid(self, tree: Any, own: int, rank: int) -> Any:
        """An expression whose first `own` axes are a plate, in the layout of a factor's plate."""
        rows = len(self.gates)
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, rows, rows + rank), self.widened(tree, rank - own)
        )

    def choices(self, rank: int) -> list[tuple[Floats, Floats | None]]:
        """The probabilities of each gate's states and their shift, in the layout of a factor."""

        def laid(x: Floats, axis: int, gate: Gate) -> Floats:
            x = jnp.swapaxes(x, axis, -1)[..., 0]
            x = x.reshape(x.shape + (1,) * gate.after * bool(gate.selector.plate))
            return self.laid(x, x.ndim - self.lead, rank)

        return [
            jax.tree.map(lambda x, n=n, gate=gate: laid(x, n, gate), gate.selector.choice(self))
            for n, gate in enumerate(self.gates)
        ]

    def weighted(self, rank: int) -> Floats:
        """The weight of each row at each state of the gates."""
        weights = self.weights.reshape((1,) * (len(self.gates) + rank) + (-1,))
        for probs, _ in self.choices(rank):
            weights = weights * probs
        return weights

    def averaged(self, values: Floats, rank: int, skip: int | None = None) -> Floats:
        """Over the gates. The values may have further axes, and be -inf at a state of no weight."""
        for axis, (probs, _) in enumerate(self.choices(rank)):
            if axis != skip:
                probs = probs.reshape(probs.shape + (1,) * (values.ndim - probs.ndim))
                values = (probs * jnp.where(probs == 0, 0, values)).sum(axis, keepdims=True)
        return values

    def ungated(self, rank: int) -> tuple[int, ...]:
        """The axes of a factor's plate along which no selector varies."""
        plate = range(len(self.gates), len(self.gates) + rank)
        return tuple(n for n in plate if all(x.shape[n] == 1 for x, _ in self.choices(rank)))

    def reduced(self, values: Floats, rank: int) -> tuple[Float[Array, " rows"], Floats]:
        """The mean of each row's sum over the plate, and a probe that gives the gates' messages."""
        values, probe = values.sum(self.ungated(rank), keepdims=True), jnp.zeros(())
        for axis, (_, shift) in enumerate(self.choices(rank)):
            if shift is not None:
                probe += (self.weights * shift * self.averaged(values, rank, axis)).sum()
        values = self.averaged(values, rank)
        return values.sum(tuple(range(values.ndim - 1))), probe
