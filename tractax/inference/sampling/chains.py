"""The loop round any Markov chain: its start, its running sums, and its diagnostics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from tractax.core.arrays import of_runs, over_runs, small, take
from tractax.core.errors import QueryError, require_count
from tractax.core.optional import needed
from tractax.core.results import Marginals
from tractax.core.variables import Domain, Names
from tractax.graphs.cells import Lookup, lookups_of
from tractax.graphs.model import GraphicalModel
from tractax.inference.approximation import Approximation, Row
from tractax.inference.sampling.sweeps import Placed, Shelves, quick, shelves_of

_WARMING, _BATCHES = 4, 16
"""The sweeps go in so many equal batches that are dropped, and so many that are kept."""
MIXED = 1.05
"""Chains have converged if no split R-hat is above this."""


class Estimate(NamedTuple):
    """A mean over the draws, and its standard error."""

    mean: Any
    error: Any


class ChainMarginals(Marginals):
    """Frequencies in Markov chains. They say nothing of `log_partition`, which is NaN.

    Attributes:
        rhat: The split R-hat of each state's indicator, laid out like `probs`.
        ess: Its effective sample size, from the means of batches and of half chains.
        draws: The states that `keep=` asks for, evenly spaced.
        statistic: The `Estimate` of the method's `statistic=`.
    """

    rhat: Float[Array, "*batch states"] = dataclasses.field(kw_only=True)
    ess: Float[Array, "*batch states"] = dataclasses.field(kw_only=True)
    draws: Int[Array, "*batch chains keep V"] = dataclasses.field(kw_only=True)
    statistic: Estimate | None = dataclasses.field(kw_only=True)

    def to_arviz(self, names: Names | None = None) -> Any:
        """The `draws` of these variables, or of all, as the posterior group of an ArviZ tree."""
        if not self.draws.shape[-2]:
            raise QueryError("no draws were kept; give the method keep=, such as Gibbs(keep=500)")
        draws = np.moveaxis(np.asarray(self.draws), (-3, -2), (0, 1))
        chosen = range(len(self.domain)) if names is None else self.domain.indices(names)
        posterior = {self.domain.name(v): draws[..., v] for v in chosen}
        return needed("arviz_base").from_dict({"posterior": posterior})


class Plan(NamedTuple):
    shelves: Shelves
    lookups: tuple[Lookup, ...]
    own: Any = None


Kernel = Callable[[PRNGKeyArray, Placed], Placed]


@dataclasses.dataclass(frozen=True)
class Chains(Approximation):
    """Attributes:
    sweeps: Steps of each chain, rounded up to a multiple of 20. The first fifth are dropped.
    chains: They start from states drawn uniformly, so that R-hat can show them stuck apart.
    keep: How many draws of each chain to store. The sweeps are raised if they are too few.
    statistic: A function from a joint state `[V]` to arrays, whose mean is wanted.
    """

    sweeps: int = 1000
    chains: int = 8
    keep: int = dataclasses.field(default=0, kw_only=True, repr=False)
    statistic: Callable | None = dataclasses.field(default=None, kw_only=True, repr=False)
    _questions = ("marginals", "sample")
    _advice = "raise sweeps=; if zeros hold the chains apart, use ParallelTempering or blocks="
    _is_random = True

    def __post_init__(self) -> None:
        require_count(self.sweeps, "sweeps")
        require_count(self.chains, "chains")
        if self.keep != 0:
            require_count(self.keep, "keep")

    def _plan(self, graph: GraphicalModel) -> Plan:
        return Plan(shelves_of(graph.skeleton), lookups_of(graph.skeleton))

    def _kernel(self, plan: Plan, row: Row) -> Kernel:
        """It takes `_copies()` columns, of which the first `chains` are counted."""
        raise NotImplementedError

    def _is_sound(self, plan: Plan, row: Row, probs: Array, last: Placed) -> Bool[Array, ""]:
        """Whether nothing that R-hat cannot see has gone wrong."""
        return jnp.array(True)

    def _copies(self) -> int:
        return self.chains

    def _keeping(self, draws: int) -> Chains:
        return dataclasses.replace(self, keep=max(1, -(-draws // self.chains)))

    def _marginals(self, plan: Plan, row: Row) -> ChainMarginals:
        row = row._replace(entries=_flat(row.entries), fields=_flat(row.fields))
        shelves, kernel, count = plan.shelves, self._kernel(plan, row), self.chains
        length = max(-(-self.sweeps // (_WARMING + _BATCHES)), -(-self.keep // _BATCHES))
        first_key, key = jax.random.split(quick(row.key))
        dtype, warming = row.fields.dtype, _WARMING * length
        slots = np.arange(_BATCHES * length) * self.keep // (_BATCHES * length)

        def measured(states: Placed) -> tuple[list[Array], Any]:
            """The indicators of all states but the first, and the statistic."""
            own = [
                x.reshape(1, -1) == np.arange(1, shelf.states.shape[1], dtype=x.dtype)[:, None]
                for x, shelf in zip(shelves.split(states), shelves.shelves, strict=True)
            ]
            return own, self.statistic and jax.vmap(self.statistic, 1)(shelves.in_order(states))

        def sweep(number: Array, carried: tuple) -> tuple:
            states, sums, draws = carried
            states = kernel(jax.random.fold_in(key, number), states)
            if self.keep:
                slot = take(slots, jnp.maximum(number - warming, 0))
                draws = lax.dynamic_update_index_in_dim(draws, states[:, :count], slot, 0)
            return states, jax.tree.map(jnp.add, sums, measured(states[:, :count])), draws

        def batch(carried: tuple, number: Array) -> tuple[tuple, Any]:
            states, halves, squares, draws = carried
            like = jax.eval_shape(measured, states[:, :count])
            zeros = jax.tree.map(lambda own: jnp.zeros(own.shape, dtype), like)
            states, sums, draws = lax.fori_loop(
                0, length, lambda n, own: sweep(number * length + n, own), (states, zeros, draws)
            )
            whole = [
                jnp.concatenate([length - x.sum(0, keepdims=True), x])
                .reshape(len(x) + 1, len(own.states), -1, count)
                .swapaxes(0, 1)
                for x, own in zip(sums[0], shelves.shelves, strict=True)
            ]
            shares = shelves.flattened(whole) / length
            is_in = (number - _WARMING) // (_BATCHES // 2) == jnp.arange(2)
            halves += is_in[:, None, None] * shares
            squares += is_in.any() * (shares**2).sum(axis=1)
            is_possible = row.terms(plan.lookups, shelves.in_order(states[:, :count])) > -jnp.inf
            return (states, halves, squares, draws), (sums[1], is_possible.all())

        start = shelves.placed(uniform_states(first_key, row.domain, row.fields, self._copies()))
        halves, squares = (
            jnp.zeros(own, dtype) for own in ((2, len(row.fields), count), len(row.fields))
        )
        draws = jnp.zeros((self.keep, len(start), count), start.dtype)
        (last, halves, squares, draws), (sums, is_possible) = lax.scan(
            batch, (start, halves, squares, draws), jnp.arange(_WARMING + _BATCHES)
        )
        probs, rhat, ess = _diagnosed(halves * (2 / _BATCHES), squares / (_BATCHES * count), length)
        converged = (rhat <= MIXED).all() & is_possible[_WARMING - 1]
        return ChainMarginals(
            row.domain,
            probs,
            jnp.full((), jnp.nan, dtype),
            converged & self._is_sound(plan, row, probs, last),
            rhat=rhat,
            ess=ess,
            draws=jax.vmap(shelves.in_order)(draws).transpose(2, 0, 1),
            statistic=self.statistic and _estimate(sums, length),
        )


def uniform_states(
    key: PRNGKeyArray, domain: Domain, fields: Array, count: int
) -> Int[Array, "V count"]:
    """Each variable takes, among the states that its field allows, the one with the most noise."""
    noise = jnp.where(fields[:, None] > -jnp.inf, jax.random.uniform(key, (len(fields), count)), -1)
    is_top = noise == over_runs(of_runs(noise, sizes := domain.cardinalities, largest=True), sizes)
    return of_runs(is_top * small(domain.steps)[:, None], sizes, largest=True)


def _diagnosed(halves: Array, squares: Array, length: int) -> tuple[Array, Array, Array]:
    """From each indicator's mean in each half chain, and the mean square of its batch means."""
    probs, parts, size = halves.mean(axis=(0, 2)), 2 * halves.shape[2], length * _BATCHES // 2
    between = halves.var(axis=(0, 2), ddof=1)
    within = (halves * (1 - halves)).mean(axis=(0, 2)).clip(0)
    is_constant = (within == 0) & (between == 0)
    rhat = jnp.sqrt((1 - 1 / size) * (1 + between / within))
    errors = jnp.maximum((squares - probs**2) / (parts * _BATCHES // 2 - 1), between / parts)
    ess = jnp.where(errors > 0, probs * (1 - probs) / errors, parts * size)
    return probs, jnp.where(is_constant, 1, rhat), ess


def _estimate(sums: Any, length: int) -> Estimate:
    def error(means: Array) -> Array:
        halves = means.reshape(2, -1, *means.shape[1:]).mean(axis=1)
        own = [x.var((0, 1), ddof=1) / (x.shape[0] * x.shape[1]) for x in (means, halves)]
        return jnp.sqrt(jnp.maximum(*own))

    means = jax.tree.map(lambda own: own[_WARMING:] / length, sums)
    return Estimate(jax.tree.map(lambda own: own.mean((0, 1)), means), jax.tree.map(error, means))


@jax.custom_jvp
def _flat(logs: Array) -> Array:
    return logs


@_flat.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise QueryError(
        "a chain's frequencies have no derivative; use AnnealedImportance, or put the model in "
        "jax.lax.stop_gradient"
    )
