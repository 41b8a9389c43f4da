"""Blocks, data and constants as operands, and the selection of members of a plate."""

import abc
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tractax.blocks.algebra.scope import Gate, Scope
from tractax.core.errors import ModelError
from tractax.expfam.distribution import as_numbers
from tractax.expfam.families.coins import Bernoulli
from tractax.expfam.families.dice import Categorical
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import Normal
from tractax.expfam.numerics.basics import Floats, Shape, safe_log
from tractax.expfam.numerics.matrices import diagonal
from tractax.expfam.numerics.vectors import Vector


class Moments(NamedTuple):
    """Attributes:
    spread: The variance of each entry or the covariance along the last axis; `None` if it is zero.
    """

    mean: Floats
    spread: Floats | None


class Operand(eqx.Module):
    """Takes `[]`, `+`, `-`, `*` and `@`, which act as in NumPy on the value for one row."""

    __array_ufunc__ = None  # so that NumPy's operators defer to these
    __iter__ = None

    @abc.abstractmethod
    def as_expression(self) -> Expression: ...

    def __getitem__(self, selectors: Any) -> Expression:
        return self.as_expression().selected(selectors)

    def _combined(self, symbol: str, other: Any, reflected: bool = False) -> Expression:
        from tractax.blocks.algebra.linear import combined  # whose results are operands too

        return combined(
            symbol, *(self.as_expression(), expression(other))[:: -1 if reflected else 1]
        )

    def __add__(self, other: Any) -> Expression:
        return self._combined("+", other)

    def __mul__(self, other: Any) -> Expression:
        return self._combined("*", other)

    def __matmul__(self, other: Any) -> Expression:
        return self._combined("@", other)

    def __rmatmul__(self, other: Any) -> Expression:
        return self._combined("@", other, reflected=True)

    def __neg__(self) -> Expression:
        return self * -1.0

    def __sub__(self, other: Any) -> Expression:
        return self + -expression(other)

    def __rsub__(self, other: Any) -> Expression:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


class Expression(Operand):
    """A function of blocks and data, for one row.

    Attributes:
        text: How messages name it.
        plate: The axes along which it has independent members.
        event: The axes of one member.
        kind: The family of a random value, or `None` for a known one.
    """

    text: str = eqx.field(static=True)
    plate: Shape = eqx.field(static=True)
    event: Shape = eqx.field(static=True)
    kind: Any = eqx.field(static=True)
    operands: tuple["Expression", ...]  # Equinox reads annotations as it makes the class

    @property
    def shape(self) -> Shape:
        return self.plate + self.event

    def as_expression(self) -> Expression:
        return self

    def selected(self, selectors: Any) -> Expression:
        picked = self
        for selector in selectors if isinstance(selectors, tuple) else [selectors]:
            if picked is not self and len(picked.plate) >= len(self.plate):
                raise ModelError(f"{picked}: a selector with a plate of its own must come last")
            picked = Pick.of(picked, expression(selector))
        return picked

    def parts(self) -> Iterator[Expression]:
        """Itself and all that it is made of, except the selectors of gates."""
        yield self
        for operand in self.operands:
            yield from operand.parts()

    def gates(self) -> list[Gate]:
        return [gate for operand in self.operands for gate in operand.gates()]

    @property
    def varies(self) -> bool:
        """Whether it has a local block, other than as a selector."""
        return any(name.kind and name.local for name in names_in(self, selectors=False))

    def fault(self) -> str | None:
        """Why this step has no expectation that is affine in its blocks, if it has none."""
        return None

    @property
    def is_joint(self) -> bool:
        """Whether products of the entries along its last axis are affine in every block."""
        if self.event or self.shape[-1:] in ((), (1,)):
            return True
        return self.kind is None and all(gate.after for gate in self.gates())

    def read(self, scope: Scope) -> Any:
        """A belief if it is a block's; otherwise the value, with random parts at their means."""
        return self.moments(scope, len(self.shape)).mean

    def moments(self, scope: Scope, rank: int, full: bool = False) -> Moments:
        """With `rank` axes of its own. `full` asks for the covariance of a joint last axis."""
        item, more = self.read(scope), rank - len(self.shape)
        if self.kind is None:
            return Moments(scope.widened(item.astype(float), more), None)
        mean, spread = scope.widened(item.gaussian(), more)
        if self.kind is MultivariateNormal:
            return Moments(mean, spread if full else diagonal(spread))
        return Moments(mean, spread[..., None] if full else spread)

    def logs(self, scope: Scope) -> Vector:
        """The expected logarithms of probabilities."""
        item = self.read(scope)
        if self.kind is None:
            return safe_log(item)
        is_mean = scope.predicts and item.value is None and not self.varies
        return (item.at_peak() if is_mean else item).statistics()

    @property
    def states(self) -> int | None:
        """How many states it has as a selector, if it can be one."""
        return None

    def choice(self, scope: Scope) -> tuple[Vector, Vector | None]:
        return self.read(scope).choice()

    def __repr__(self) -> str:
        return self.text


class Name(Expression):
    """A block, or a column of the data.

    Attributes:
        local: Whether each row has its own.
        size: For a categorical block, its number of states.
    """

    local: bool = eqx.field(static=True)
    size: int | None = eqx.field(static=True, default=None)

    @property
    def states(self) -> int | None:
        return 2 if self.kind is Bernoulli else self.size if self.kind is Categorical else None

    def read(self, scope: Scope) -> Any:
        return self.led(scope, scope.values[self.text])

    def choice(self, scope: Scope) -> tuple[Vector, Vector | None]:
        return self.led(scope, scope.values[self.text].choice())

    def led(self, scope: Scope, tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.expand_dims(x, range(scope.lead - self.local)), tree)


class Constant(Expression):
    value: Any

    def read(self, scope: Scope) -> Array:
        return jnp.expand_dims(self.value, range(scope.lead))


class Pick(Expression):
    """Members along the first axis of a plate, chosen by known indices or by a gate."""

    gate: Expression | None

    @staticmethod
    def of(source: Expression, selector: Expression) -> Pick:
        text, size = f"{source}[{selector}]", source.plate[:1]
        is_gated = any(gate.selector.plate for gate in source.gates())
        if not size or is_gated or not isinstance(source, Name | Constant | Pick):
            raise ModelError(f"{text}: only the plate of a block or of an array can be indexed")
        plate = selector.plate + source.plate[1:]
        if selector.kind is None and not selector.gates():
            if isinstance(selector, Constant) and selector.shape and source.states:
                # Gates are told apart by their text.
                text = f"{source}[{_indices(selector.value)}]"
            if isinstance(selector, Constant) and (bad := outside(selector.value, *size)).any():
                raise ModelError(f"{source} has {size[0]} members, and no {selector.value[bad][0]}")
            return Pick(text, plate, source.event, source.kind, (source, selector), None)
        if (selector.states,) != size or selector.gates():
            raise ModelError(
                f"{text}: the selector must be data, or a categorical block of {size[0]} states"
            )
        if any(gate.selector.text == selector.text for gate in source.gates()):
            raise ModelError(f"{text}: one selector cannot index two axes")
        return Pick(text, plate, source.event, source.kind, (source,), selector)

    @property
    def states(self) -> int | None:
        return self.operands[0].states

    def gates(self) -> list[Gate]:
        source = self.operands[0]
        after = len(source.shape) - 1
        inner = [Gate(gate.selector, len(self.shape)) for gate in source.gates()]
        return [*inner, Gate(self.gate, after)] if self.gate else inner

    def read(self, scope: Scope) -> Any:
        source, rows = self.operands[0].read(scope), len(scope.gates)
        if self.gate:
            axis, own = scope.axis_of(self.gate), len(self.gate.plate)
            moved = jax.tree.map(lambda x: x.swapaxes(axis, rows + 1).squeeze(rows + 1), source)
            return scope.widened(moved, own)
        size, given = (
            self.operands[0].plate[0],
            self.operands[1].read(scope).squeeze(tuple(range(rows))),
        )
        indices = jnp.where(outside(given, size), size, given).astype(int)

        def take(x: Array, indices: Array) -> Array:
            return jnp.take(x.astype(float), indices, axis=rows, mode="fill", fill_value=np.nan)

        def by_row(x: Array) -> Array:
            if x.shape[rows] == 1:
                return take(x.squeeze(rows), indices)
            own = jnp.broadcast_to(indices, (x.shape[rows], *indices.shape[1:]))
            return jax.vmap(take, (rows, 0), rows)(x, own)

        return jax.tree.map(by_row, source)


def _indices(array: Any) -> str:
    array = np.asarray(array).astype(int)
    return str(array.tolist()) if array.size <= 8 else f"<indices {zlib.crc32(array.tobytes()):x}>"


def outside(indices: Any, size: int) -> Any:
    return ~((indices >= 0) & (indices < size) & (indices % 1 == 0))


def expression(value: Any) -> Expression:
    """Numbers, as an operand that a block or a column can index: `expression(table)[z]`."""
    if isinstance(value, Operand):
        return value.as_expression()
    array = as_numbers(value, "a constant in a model")
    text = (
        f"<array {list(array.shape)}>"
        if array.ndim or np.ndim(value) or isinstance(value, jax.Array)
        else f"{value}"
    )
    return Constant(text, array.shape, (), None, (), array.astype(jnp.result_type(float)))


def is_linear(value: Expression) -> bool:
    return value.kind in (None, Normal, MultivariateNormal)


def distinct(gates: Iterable[Gate]) -> tuple[Gate, ...]:
    return tuple({gate.selector.text: gate for gate in gates}.values())


def names_in(*expressions: Expression, selectors: bool = True) -> list[Name]:
    """Each use of a block or a column. A gate is one use, however many parameters it selects."""
    gates = distinct(gate for x in expressions for gate in x.gates()) if selectors else ()
    everything = [*expressions, *(gate.selector for gate in gates)]
    return [part for x in everything for part in x.parts() if isinstance(part, Name)]
