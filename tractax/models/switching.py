"""The switching linear dynamical system."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from tractax.blocks import Global, Input, LinearChain, MarkovChain, Model, Readout
from tractax.blocks.data import Batch
from tractax.blocks.model import with_first_beliefs
from tractax.expfam import MatrixNormalInverseWishart
from tractax.expfam.numerics.matrices import apply, inverse
from tractax.inference.variational.seeding import clusters, evenly, standardised
from tractax.inference.variational.start import refitted
from tractax.models.chains import SequenceRecipe, transitions
from tractax.models.factors import principal
from tractax.sequences.evidence import Part

_WINDOW, _TRIES, _ROUNDS, _SAMPLE = 5, 8, 10, 8192


def dynamics_blocks(size: int, regimes: int, stickiness: Any) -> list[Any]:
    """Weak priors, for states of about unit variance that change little in a step."""
    units = jnp.eye(size + 1)
    prior = MatrixNormalInverseWishart(
        units[:-1], units / 10, jnp.array(size + 2.0), units[:-1, :-1] / 100
    )
    if regimes == 1:
        return [Global("dynamics", prior)]
    return [Global("dynamics", prior, plate=regimes), *transitions(regimes, 1.0, stickiness)]


def chain_blocks(blocks: dict[str, Any], steps: int) -> list[Any]:
    """The local blocks, of which the last is the `state`."""
    lengths, regime = Input("lengths"), []
    if "transition" in blocks:
        regime = [MarkovChain("regime", blocks["initial"], blocks["transition"], steps, lengths)]
    return [*regime, LinearChain("state", blocks["dynamics"], steps, *regime, lengths=lengths)]


def started_from[M: Model](
    key: PRNGKeyArray, model: M, batch: Batch, path: Array, scale: Array
) -> M:
    """The global blocks given a guess of the states, and regimes that suit their moves.

    States that have no axis of steps are clustered as they are.
    """
    model = model._believing(with_first_beliefs(model._global_blocks, model._scope(None, key)))
    local = with_first_beliefs(model._local_blocks, model._scope(batch, key))
    local["state"] = local["state"].at_point(path)
    if "regime" in local:
        count: Any = model._blocks["regime"].child.states
        if path.ndim == 2:
            labels = clusters(key, standardised(path), batch.weights, count)
        else:
            is_known = (path != 0).any(axis=2)
            times, lengths = jnp.arange(path.shape[1]), batch.columns["lengths"][:, None]
            weights = (
                (times < lengths) & is_known & jnp.roll(is_known, 1, axis=1) & (times > 0)
            ) * batch.weights[:, None]
            labels = _regimes(key, path, weights, count)
        local["regime"] = local["regime"].at_point(labels)
    return refitted(model, batch, local, scale, model.keys(), key)  # pyright: ignore[reportReturnType]


def _regimes(
    key: PRNGKeyArray, path: Float[Array, "rows steps D"], weights: Array, count: int
) -> Int[Array, "rows steps"]:
    """As k-means, with a regression of the moves for each centre: the best of a few tries."""
    inputs = jnp.concatenate([jnp.roll(path, 1, axis=1), jnp.ones_like(path[..., :1])], axis=2)
    moves, units = path - inputs[..., :-1], jnp.eye(inputs.shape[2])
    typical = (
        jnp.einsum("nt,ntd->d", weights, moves**2) / weights.sum() + jnp.finfo(path.dtype).tiny
    )

    def nearby(values: Array) -> Array:
        window, padding = (1, _WINDOW, 1), ((0, 0), (_WINDOW // 2, _WINDOW // 2), (0, 0))
        return lax.reduce_window(values, 0.0, lax.add, window, (1, 1, 1), padding)

    def costs(members: Float[Array, "rows steps K"]) -> Float[Array, "rows steps K"]:
        members *= weights[..., None]
        squares = jnp.einsum("ntk,nti,ntj->kij", members, inputs, inputs) + units / 10
        slopes = jnp.linalg.solve(squares, jnp.einsum("ntk,nti,ntd->kid", members, inputs, moves))
        errors = (moves[:, :, None] - jnp.einsum("nti,kid->ntkd", inputs, slopes)) ** 2
        noise = (jnp.einsum("ntk,ntkd->kd", members, errors) + typical) / (1 + members.sum((0, 1)))[
            :, None
        ]
        return nearby(weights[..., None] * (errors / noise + jnp.log(noise)).sum(axis=3))

    def attempt(key: PRNGKeyArray) -> Array:
        seeds = jax.random.choice(key, weights.size, (count,), p=weights.ravel())
        members = nearby(
            nearby(jax.nn.one_hot(seeds, weights.size, axis=0).reshape(*weights.shape, -1))
        )
        return lax.fori_loop(
            0, _ROUNDS, lambda _, own: costs(jax.nn.one_hot(own.argmin(2), count)), costs(members)
        )

    tries = lax.map(attempt, jax.random.split(key, _TRIES))
    return tries[tries.min(axis=3).sum(axis=(1, 2)).argmin()].argmin(axis=2)


class SwitchingLDS(SequenceRecipe):
    """A Markov chain of regimes chooses the linear dynamics of a state, which is read with noise.

    The posterior is a discrete chain times a Gaussian one: structured mean field. Its blocks are
    `dynamics` and `emission`, whose weights end with an offset, `initial` and `transition`, and the
    local `regime` and `state`. With one regime it is a Bayesian linear dynamical system.

    Args:
        dimension: Of the state.
        stickiness: What the prior adds to the count of staying in a regime.
    """

    regimes: int = eqx.field(static=True)
    dimension: int = eqx.field(static=True)
    stickiness: Array

    def __init__(self, regimes: int, dimension: int, *, stickiness: ArrayLike = 10.0) -> None:
        super().__init__()
        self.regimes, self.dimension = (
            self._whole(regimes, "regimes"),
            self._whole(dimension, "dimension"),
        )
        self.stickiness = self._positive(stickiness, "stickiness")

    def _parts(self) -> dict[str, Part]:
        return {"values": Part((None,))}

    def _factors(self, key: PRNGKeyArray, x: Array, rows: Array) -> Sequence[Any]:
        (centre, variance), size = _moments(x), self.dimension + 1
        loc = jnp.zeros((len(centre), 1, size)).at[:, 0, -1].set(centre)
        prior = MatrixNormalInverseWishart(
            loc, jnp.eye(size) / 1000, jnp.array(3.0), variance[:, None, None] / 1000
        )
        blocks = [
            Global("emission", prior),
            *dynamics_blocks(self.dimension, self.regimes, self.stickiness),
        ]
        return self._joined(blocks, x.shape[1:])

    def _locals(self, blocks: dict[str, Any], shape: tuple[int, ...]) -> Sequence[Any]:
        local = chain_blocks(blocks, shape[0])
        return *local, Readout("x", blocks["emission"], local[-1])

    def _described(self, key: PRNGKeyArray, batch: Batch, rows: Array) -> Self:
        model, x = super()._described(key, batch, rows), batch.columns["x"].astype(float)
        if model.beliefs:
            return model
        # The first states are principal components of the values, beside a few later ones.
        centre, variance = _moments(x)
        x, lags = (x - centre) / jnp.sqrt(variance), self.dimension // x.shape[2]
        padded = jnp.pad(x, ((0, 0), (0, lags), (0, 0)), mode="edge")
        x = jnp.concatenate([padded[:, n : n + x.shape[1]] for n in range(lags + 1)], axis=2)
        x = jnp.where(seen := jnp.isfinite(x), x, 0)
        steps = x.reshape(-1, x.shape[2])
        loadings, noise = principal(steps[evenly(len(steps), _SAMPLE)], self.dimension)
        squares = jnp.einsum("ntp,pi,pj->ntij", 1.0 * seen, loadings, loadings)
        path = apply(inverse(squares + noise / 10 * jnp.eye(self.dimension)), x @ loadings)
        return started_from(key, model, batch, path, rows / batch.weights.sum())


def _moments(x: Float[Array, "rows steps P"]) -> tuple[Array, Array]:
    x = jnp.where(jnp.isinf(x), jnp.nan, x)
    variance = jnp.nanvar(x, axis=(0, 1))
    return jnp.nan_to_num(jnp.nanmean(x, axis=(0, 1))), jnp.where(variance > 0, variance, 1)
