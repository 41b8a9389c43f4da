"""A first posterior. Priors are symmetric, so blocks that could trade places are set apart."""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from tractax.blocks.algebra.expressions import Expression, Name, Pick, names_in
from tractax.blocks.algebra.linear import Dot, Product
from tractax.blocks.algebra.scope import Scope, forked
from tractax.blocks.beliefs import Belief
from tractax.blocks.data import Batch
from tractax.blocks.factors.circuit import Tilted, Variables
from tractax.blocks.factors.factor import Conditional
from tractax.blocks.model import Model, with_first_beliefs
from tractax.expfam import Bernoulli, Multinomial, VonMises, constraints
from tractax.inference.variational.passes import Beliefs, from_priors, over_rows
from tractax.inference.variational.seeding import clusters, evenly, standardised
from tractax.inference.variational.updates import moved

_SAMPLE = 8192
"""Rows that the start is found from, if there are local blocks to guess."""


def started(
    key: PRNGKeyArray,
    model: Model,
    batch: Batch,
    scale: Array,
    fixed: Collection[str],
    one: bool = False,
) -> Model:
    """The global blocks that have no `start`, given guesses of the rest, or `one` cluster."""
    model = model._believing(with_first_beliefs(model._global_blocks, model._scope(None, key)))
    if model._local_blocks and batch.rows > _SAMPLE and not batch.bags:
        rows = evenly(batch.rows, _SAMPLE)
        scale *= batch.rows / _SAMPLE
        columns, weights = jax.tree.map(lambda x: x[rows], (batch.columns, batch.weights))
        batch = Batch(columns, weights, batch.size, batch.complete)
    unset = [b.name for b in model._global_blocks if b.start is None and b.name not in fixed]
    free = [name for name in unset if name not in model._nonconjugate]
    scope, local = model._scope(batch, key), {}
    for name in sorted(symmetric := _symmetric(model).intersection(unset)):
        model = model._believing(
            {name: _leaning(model._blocks[name], model.beliefs[name], forked(key, name))}
        )
    for factor in model.factors:
        for name, guess in factor.guesses(factor.within(scope), scale).items():
            if name in free:
                free.remove(name)
                model = moved(model, {name: model.beliefs[name].natural() + guess})[0]
    if not free:
        return model
    for block in model._local_blocks:
        prior = block.first_belief(scope.believing(local))
        local[block.name] = block.at_draw(prior, forked(key, block.name))
    for selector, x in gated_data(model, scope).values():
        name = names_in(selector)[0].text
        if any(model._blocks[parent].start is not None for parent in model._blocks[name].latent()):
            continue  # its draw is better than a guess
        weights = jnp.repeat(batch.weights, len(x) // batch.rows)
        labels = jnp.zeros(len(x), int)
        if not one:
            labels = clusters(forked(key, selector.text), x, weights, selector.states)
            labels = _matched(labels, weights, selector, scope.believing(local))
        local[name] = _labelled(local[name], selector, labels.reshape(batch.rows, *selector.plate))
    # Were the noise found before the locations, it would explain all of their distance from zero.
    free.sort(
        key=lambda name: (
            name in symmetric,
            not getattr(model._blocks[name].family, "_location", None),
        )
    )
    return refitted(model, batch, local, scale, free, key)


def refitted(
    model: Model,
    batch: Batch,
    local: Beliefs,
    scale: Array | float,
    names: list[str],
    key: PRNGKeyArray,
) -> Model:
    """These global blocks given the local ones; twice, as the first brings their origins near."""

    def refit(_: Array, beliefs: Beliefs) -> Beliefs:
        fitted = model._believing(beliefs)
        for colour in model._colours(names):
            sent = over_rows(fitted, batch, key, colour, local, held=True).messages
            targets = jax.tree.map(
                lambda a, b: a + scale * b, from_priors(fitted, key, colour)[0], sent
            )
            fitted = moved(fitted, targets)[0]
        return fitted.beliefs

    return model._believing(jax.lax.fori_loop(0, 2, refit, model.beliefs)) if names else model


def gated_data(model: Model, scope: Scope) -> dict[str, tuple[Any, Float[Array, "items D"]]]:
    """For each local selector of an observed column's parameters, the data that it explains."""
    found: dict[str, tuple[Expression, list[Array]]] = {}
    observed = [f for f in model.factors if isinstance(f, Conditional) and not f.child.kind]
    for factor, (selector, after) in ((f, gate) for f in observed for gate in f.gates()[:1]):
        is_aligned = selector.plate in ((), factor.child.plate[: factor.rank - after])
        if isinstance(selector, Name | Variables) and names_in(selector)[0].local and is_aligned:
            x = scope.values[factor.name].astype(float)
            features = _features(factor, x, len(x) * math.prod(selector.plate))
            found.setdefault(selector.text, (selector, []))[1].append(features)
    return {text: (selector, jnp.hstack(parts)) for text, (selector, parts) in found.items()}


def _features(factor: Conditional, x: Array, items: int) -> Float[Array, "items D"]:
    """On a scale on which the family's members are about equally wide."""
    support = factor.family.support
    if factor.child.size:
        return jax.nn.one_hot(x, factor.child.size).reshape(items, -1)
    if factor.family is Multinomial:
        return jnp.nan_to_num(jnp.sqrt(x / x.sum(axis=-1, keepdims=True))).reshape(items, -1)
    if factor.family is VonMises:
        return jnp.nan_to_num(jnp.stack([jnp.cos(x), jnp.sin(x)], axis=-1)).reshape(items, -1)
    if support in (constraints.positive, constraints.nonnegative):
        x = jnp.where(x > 0, jnp.log(x), jnp.nan)
    return standardised((jnp.sqrt(x) if support == constraints.count else x).reshape(items, -1))


def _symmetric(model: Model) -> set[str]:
    """Selectors, blocks that multiply each other, and selected ones that are not refitted."""
    arguments = [x for factor in model.factors for x in factor.arguments]
    products = [
        p
        for x in arguments
        for p in x.parts()
        if isinstance(p, Dot | Product) and all(y.kind for y in p.operands)
    ]
    selectors = [gate.selector for x in arguments for gate in x.gates()]
    picks = [p for x in arguments for p in x.parts() if isinstance(p, Pick) and p.gate]
    selected = {name.text for name in names_in(*picks, selectors=False)} & model._nonconjugate
    return selected | {name.text for name in names_in(*products, *selectors, selectors=False)}


def _leaning(block: Conditional, belief: Any, key: PRNGKeyArray) -> Any:
    """The belief, moved at random."""
    point = block.at_draw(belief, key)
    if isinstance(point, Tilted):
        return Tilted(point.soft, point.probs)
    if point.family._location:
        return Belief(point.family)
    if block.child.states:
        lean = 2 * point.value - 1 if block.family is Bernoulli else point.statistics()
        return belief.at(belief.natural() + 8 * lean)
    (first, *rest), tree = jax.tree.flatten(belief.natural())
    return belief.at(tree.unflatten([first * (1 + jax.random.uniform(key, first.shape)), *rest]))


def _matched(labels: Array, weights: Array, selector: Any, scope: Scope) -> Array:
    """Renumbered, so that the larger clusters take the states that were drawn more often."""
    drawn = selector.choice(scope)[0].reshape(-1, selector.states).sum(axis=0)
    sizes = jnp.zeros(selector.states).at[labels].add(weights)
    return jnp.argsort(drawn)[jnp.argsort(jnp.argsort(sizes))][labels]


def _labelled(point: Any, selector: Any, labels: Array) -> Any:
    if not isinstance(point, Tilted):
        return point.at_point(labels)
    probs = point.probs.at[:, selector.places].set(jax.nn.one_hot(labels, selector.states))
    return Tilted(point.soft, probs, point.value)
