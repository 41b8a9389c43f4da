"""Coordinate ascent, stochastic variational inference and block Gibbs: one loop, three ways.

Each global block moves towards the natural parameters `∂g/∂t`, where `g` is the log joint and `t`
its statistics. The methods differ in how far it moves, and in what then stands for `t`.
"""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.blocks.algebra.scope import forked
from tractax.blocks.data import Batch
from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model, with_first_beliefs
from tractax.core.errors import QueryError, listing
from tractax.core.evidence import is_known
from tractax.expfam.distribution import compiled
from tractax.expfam.numerics.roots import iterate
from tractax.inference.variational.faults import explain
from tractax.inference.variational.passes import Beliefs, Messages, from_priors, over_rows
from tractax.inference.variational.start import started
from tractax.inference.variational.updates import moved

_HALVINGS = 40


class State(eqx.Module):
    """Attributes:
    model: With the current posterior, estimate or draw of its global blocks.
    step: How many steps have been taken.
    memory: What the method keeps of the rows from one step to the next.
    """

    model: Any
    step: Int[Array, ""]
    key: PRNGKeyArray
    memory: Any
    free: tuple[str, ...] = eqx.field(static=True)

    def following(self, model: Model, memory: Any) -> "State":
        return State(model, self.step + 1, self.key, memory, self.free)


class Info(eqx.Module):
    """Attributes:
    objective: For all the data, of the model that the step started from. It is NaN if the step
        failed under `jit`; outside, an error names the cause.
    shortened: Whether a block stopped short of its step, in order to stay in its family's domain.
    """

    objective: Float[Array, ""]
    shortened: Bool[Array, ""]


class Method(eqx.Module):
    """A pair of pure functions, which run under `jit`, `vmap` and `scan`."""

    _batched: ClassVar[bool] = False
    """Whether a step takes only some of the rows."""
    _draws: ClassVar[bool] = False

    def init(
        self, key: PRNGKeyArray, model: Model, batch: Any, *, fixed: str | Iterable[str] = ()
    ) -> State:
        """The first state. A ready-made model takes its shapes and its priors from this batch.

        Args:
            batch: An array or a table; or, for a model of several columns, a dict or a table.
            fixed: Names of global blocks that keep their current beliefs.
        """
        if not isinstance(model, Model):
            raise QueryError(
                f"{type(self).__name__} takes a model made of blocks, not a {type(model).__name__}"
            )
        model = model._meeting(batch)
        return self._begun(key, model, model._read(batch), fixed)

    def step(self, state: State, batch: Any) -> tuple[State, Info]:
        """Update the local blocks of these rows, and then every global block that is not fixed."""
        rows = state.model._read(batch)
        following, info = advance(self, state, rows)
        if is_known(info.objective) and not np.isfinite(info.objective):
            explain(state.model, rows, following.model)
        return following, info

    def _begun(
        self,
        key: PRNGKeyArray,
        model: Model,
        batch: Batch,
        fixed: str | Iterable[str],
        numbers: Any = None,
    ) -> State:
        state, sound = _init(
            self, key, model, batch, (fixed,) if isinstance(fixed, str) else tuple(fixed)
        )
        if is_known(sound) and not sound:
            explain(state.model, batch, numbers=numbers)
        return state

    def _init(self, key: PRNGKeyArray, model: Model, batch: Batch, fixed: tuple[str, ...]) -> State:
        keys, scale = jax.random.split(key, 4), self._scale(batch)
        model = model._described(keys[0], batch, scale * batch.weights.sum())
        if unknown := set(fixed) - set(model.keys()):
            raise QueryError(
                f"there is no global block {listing(unknown)} to fix, only {listing(model.keys())}"
            )
        free = tuple(name for name in model.keys() if name not in fixed)  # noqa: SIM118
        self._check(model, free)
        if not model.beliefs:
            model = self._started(keys[1], model, batch, scale, fixed)
        model = self._settled(model, free, keys[2])
        return State(
            model,
            jnp.zeros((), jnp.int32),
            keys[3],
            self._memory(model, batch, free, keys[2]),
            free,
        )

    def _step(self, state: State, batch: Batch) -> tuple[State, Info]:
        model, local, scale = state.model, state.memory, self._scale(batch)
        if any(len(x) != batch.rows for x in jax.tree.leaves(local)):
            raise QueryError(
                f"{type(self).__name__} takes all the rows that init was given at each step"
            )
        objectives, shortened = [], jnp.array(False)
        for number, colour in enumerate(model._colours(state.free) or [[]]):
            key, held = self._key(state, number), bool(number) and local is not None
            keep = model._iterates and not held
            rows = over_rows(
                model, batch, key, colour, local, held=held, keep=keep, draws=self._draws
            )
            sent, prior = from_priors(model, key, colour, draws=self._draws)
            local = rows.local if keep else local
            targets = jax.tree.map(lambda a, b: a + scale * b, sent, rows.messages)
            objectives.append(prior + scale * rows.total)

            def objective(model: Model, key: PRNGKeyArray = key, local: Any = local) -> Array:
                rows = over_rows(model, batch, key, (), local, held=local is not None)
                return from_priors(model, key)[1] + scale * rows.total

            rate = self._rate(state, batch, model, targets, objective, objectives[-1])
            model, short = moved(model, targets, rate)
            model, shortened = (
                self._settled(model, colour, key),
                shortened | short,
            )
        memory = None if state.memory is None else local
        return state.following(model, memory), Info(objectives[0], shortened)

    # What the methods differ in.

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        """Refuse a model that the method is not right for."""

    def _started(
        self, key: PRNGKeyArray, model: Model, batch: Batch, scale: Array, fixed: tuple[str, ...]
    ) -> Model:
        return started(key, model, batch, scale, fixed)

    def _scale(self, batch: Batch) -> Array:
        return jnp.ones(())

    def _key(self, state: State, colour: int) -> PRNGKeyArray:
        return state.key

    def _rate(
        self,
        state: State,
        batch: Batch,
        model: Model,
        targets: Messages,
        objective: Callable[[Model], Array],
        current: Array,
    ) -> Array:
        return jnp.ones(())

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return belief if belief.value is None else block.at(belief, belief.natural())

    def _memory(self, model: Model, batch: Batch, free: tuple[str, ...], key: PRNGKeyArray) -> Any:
        return (
            with_first_beliefs(model._local_blocks, model._scope(batch, key))
            if model._iterates
            else None
        )

    def _settled(self, model: Model, names: Iterable[str], key: PRNGKeyArray) -> Model:
        return model._believing(
            {
                name: self._standing_for(
                    model._blocks[name], model.beliefs[name], forked(key, f"a draw of {name}")
                )
                for name in names
            }
        )


class CoordinateAscent(Method):
    """Mean-field variational inference on all the rows. `info.objective` is the ELBO; it never falls.

    A step is one pass over the rows for each group of global blocks that share no factor. A block
    of a `Nonconjugate` factor takes the natural-gradient step, halved for as long as that gains.
    """

    def _rate(
        self,
        state: State,
        batch: Batch,
        model: Model,
        targets: Messages,
        objective: Callable[[Model], Array],
        current: Array,
    ) -> Array:
        if model._nonconjugate.isdisjoint(targets):
            return jnp.ones(())

        def halve(search: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
            rate, best, height = search
            value = objective(moved(model, targets, rate)[0])
            gains = value > height
            found = jnp.where(gains, rate, best), jnp.where(gains, value, height)
            return (rate / 2, *found), ~gains & (best > 0)

        floor = current - 4 * jnp.finfo(current.dtype).eps * abs(current)
        return iterate(halve, (jnp.ones(()), jnp.zeros(()), floor), jnp.array(False), _HALVINGS)[0][
            1
        ]


def _decay(step: Array) -> Array:
    return (step + 2.0) ** -0.6


class SVI(Method):
    """Stochastic variational inference. `info.objective` is an unbiased estimate of the ELBO.

    Each step moves the global blocks along the natural gradient that one batch gives. Its cost and
    the size of the state do not depend on `rows`.

    Args:
        rows: How many there are in all. `tx.fit` finds this itself, unless the data is a stream.
        step_size: Between 0 and 1: a number, or an Optax schedule. The default is `(t + 2)^-0.6`.
    """

    rows: Any
    step_size: Any
    _batched: ClassVar[bool] = True

    def __init__(
        self, rows: int | None = None, step_size: float | Callable[[Array], Any] = _decay
    ) -> None:
        if rows is not None and is_known(rows) and not rows >= 1:
            raise QueryError(f"rows must be the number of rows in all the data, not {rows!r}")
        first = step_size(0) if callable(step_size) else step_size
        if is_known(first) and not 0 <= first <= 1:
            raise QueryError(f"step_size must be between 0 and 1, not {float(first):g}")
        self.rows = None if rows is None else rows * 1.0
        self.step_size = jax.tree_util.Partial(step_size) if callable(step_size) else step_size

    def _scale(self, batch: Batch) -> Array:
        if self.rows is None:
            raise QueryError("SVI needs rows=, the number of rows in all the data")
        return self.rows / batch.size

    def _key(self, state: State, colour: int) -> PRNGKeyArray:
        return jax.random.fold_in(state.key, state.step)

    def _rate(self, state: State, batch: Batch, *_: Any) -> Array:
        size = self.step_size(state.step) if callable(self.step_size) else self.step_size
        return size * batch.size / batch.rows  # a short last batch says less

    def _memory(self, *_: Any) -> None:
        return None


class BlockGibbs(Method):
    """Draws each block from its exact conditional. `state.model` holds the draws of the global ones.

    `info.objective` is the log joint density. A step costs what one of `CoordinateAscent` does.
    """

    _draws: ClassVar[bool] = True

    def _check(self, model: Model, free: tuple[str, ...]) -> None:
        for factor in (factor for factor in model.factors if factor.inexact):
            raise factor.refuse(
                f"{factor.inexact}, so BlockGibbs cannot draw from its conditionals"
            )

    def _init(self, key: PRNGKeyArray, model: Model, batch: Batch, fixed: tuple[str, ...]) -> State:
        state = super()._init(key, model, batch, fixed)
        return eqx.tree_at(lambda s: s.model, state, at_peaks(state.model))

    def _key(self, state: State, colour: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(state.key, state.step), colour)

    def _standing_for(self, block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
        return block.at_draw(belief, key) if belief.value is None else belief

    def _memory(
        self, model: Model, batch: Batch, free: tuple[str, ...], key: PRNGKeyArray
    ) -> Beliefs | None:
        return (
            over_rows(model, batch, key, keep=True, draws=True).local if model._iterates else None
        )


def at_peaks(model: Model) -> Model:
    """With a point for every global block."""
    spread = {name: belief for name, belief in model.beliefs.items() if belief.value is None}
    return model._believing({name: model._blocks[name].at_peak(x) for name, x in spread.items()})


def _is_sound(model: Model) -> Bool[Array, ""]:
    return reduce(
        jnp.logical_and, (x.is_valid().all() for x in model.beliefs.values()), jnp.array(True)
    )


@partial(compiled, static_argnums=4)
def _init(
    method: Method, key: PRNGKeyArray, model: Model, batch: Batch, fixed: tuple[str, ...]
) -> tuple[State, Array]:
    state = method._init(key, model, batch, fixed)
    return state, _is_sound(state.model)


@compiled
def advance(method: Method, state: State, batch: Batch) -> tuple[State, Info]:
    state, info = method._step(state, batch)
    return state, Info(jnp.where(_is_sound(state.model), info.objective, jnp.nan), info.shortened)
