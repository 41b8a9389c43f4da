"""A compiled circuit as a block. A belief is that circuit under soft evidence."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from tractax.blocks.algebra.expressions import Expression
from tractax.blocks.algebra.scope import Scope
from tractax.blocks.factors.factor import Bound, Conditional
from tractax.circuits import queries
from tractax.circuits.circuit import Circuit
from tractax.core.errors import ModelError
from tractax.core.evidence import UNOBSERVED, Evidence
from tractax.core.variables import Domain
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.vectors import Vector


class Tilted(eqx.Module):
    """As a `Belief`. The statistics are an indicator for each state of each variable."""

    soft: Float[Array, "*batch states"]
    probs: Float[Array, "*batch states"]
    value: Float[Array, "*batch V"] | None = None
    shift: Float[Array, "*batch states"] | None = None

    def natural(self) -> Vector:
        return self.soft

    def probed(self, shift: Vector | None) -> Self:
        return type(self)(self.soft, self.probs, self.value, shift)

    def statistics(self) -> Vector:
        return self.probs if self.shift is None else self.probs + self.shift

    def is_valid(self) -> Bool[Array, "*batch"]:
        return (self.probs == self.probs).all(axis=-1)

    def change_from(self, old: Self) -> Vector:
        return abs(self.probs - old.probs)


class Variables(Expression):
    """Some of a circuit's variables, which have as many states as each other."""

    entries: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def states(self) -> int:
        return len(self.entries[0])

    @property
    def places(self) -> np.ndarray:
        return np.reshape(self.entries, (*self.plate, -1))

    def read(self, scope: Scope) -> Tilted:
        whole = self.operands[0].read(scope)
        return jax.tree.map(
            lambda x: x[..., self.places], Tilted(whole.soft, whole.probs, None, whole.shift)
        )

    def choice(self, scope: Scope) -> tuple[Vector, Vector | None]:
        part = self.read(scope)
        return part.probs, part.shift


class Structured(Conditional):
    circuit: Circuit

    @property
    def domain(self) -> Domain:
        return self.circuit.domain

    def as_expression(self) -> Expression:
        return self[[variable.name for variable in self.domain.variables]]

    def __getitem__(self, names: Any) -> Expression:
        """One variable by its name, or a list of them as a plate."""
        indices = self.domain.indices(names)
        entries = tuple(tuple(self.domain.entries([v]).tolist()) for v in indices)
        if len(set(map(len, entries))) != 1:
            raise ModelError(
                f"these variables of {self.name!r} differ in their numbers of states; "
                f"take them by name, as in {self.name}[{self.domain.name(0)!r}]"
            )
        plate = () if isinstance(names, str) else (len(indices),)
        text = (
            self.name
            if indices == tuple(range(len(self.domain))) and plate
            else f"{self.name}[{names!r}]"
        )
        return Variables(text, plate, (), Circuit, (self.child,), entries)

    def member(self, scope: Scope) -> Circuit:
        return self.circuit

    def bound(self, scope: Scope) -> Bound:
        belief = scope.values[self.name]
        if belief.value is not None:
            values = queries.log_share(
                self.circuit, Evidence(self.domain, belief.value), self.circuit
            )
        else:
            tilt = jnp.where(belief.probs == 0, 0, belief.probs * belief.soft).sum(axis=-1)
            values = (
                queries.log_share(self.circuit, self._evidence(belief.soft), self.circuit) - tilt
            )
        return Bound(values.reshape(-1), jnp.zeros(()))

    def first_belief(self, scope: Scope) -> Tilted:
        belief = self.at(None, jnp.zeros(self.domain.state_count))
        rows = (len(scope.weights),) * self.child.local
        return jax.tree.map(lambda x: jnp.broadcast_to(x, rows + x.shape), belief)

    def draw(self, key: PRNGKeyArray, scope: Scope) -> Floats:
        return self.at_draw(self.first_belief(scope), key).value  # pyright: ignore[reportReturnType]

    def at(self, belief: Any, natural: Vector) -> Tilted:
        # Each variable's largest entry becomes zero, so that the divergence does not cancel.
        owners, columns = self.domain.owners, jnp.moveaxis(natural, -1, 0)
        tops = jax.ops.segment_max(columns, owners, len(self.domain), indices_are_sorted=True)
        soft = jnp.moveaxis(columns - tops[owners], 0, -1)
        return Tilted(soft, queries.marginals(self.circuit, self._evidence(soft)).probs)

    def at_peak(self, belief: Tilted) -> Tilted:
        everything = tuple(range(len(self.domain)))
        best = queries.most_probable(self.circuit, self._evidence(belief.soft), everything)
        return self.at_point(belief, best.state)

    def at_draw(self, belief: Tilted, key: PRNGKeyArray) -> Tilted:
        return self.at_point(
            belief, queries.sample(key, self.circuit, self._evidence(belief.soft), ())[0]
        )

    def at_point(self, belief: Tilted, value: Array) -> Tilted:
        owners, own = self.domain.owners, self.domain.steps
        return Tilted(belief.soft, (value[..., owners] == own).astype(float), value.astype(float))

    def shown(self, belief: Tilted) -> Any:
        if belief.value is not None:
            return belief.value.astype(int)
        return queries.marginals(self.circuit, self._evidence(belief.soft))

    def _evidence(self, soft: Vector) -> Evidence:
        return Evidence(
            self.domain, jnp.full((*soft.shape[:-1], len(self.domain)), UNOBSERVED), soft
        )
