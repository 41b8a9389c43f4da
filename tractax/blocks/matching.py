"""Matching arguments to a family's parameters, and refusing what is not conjugate."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tractax.blocks.algebra.expressions import (
    Constant,
    Expression,
    Pick,
    is_linear,
)
from tractax.blocks.algebra.linear import Arithmetic
from tractax.blocks.algebra.probabilities import Sparse, holds_probabilities
from tractax.blocks.factors.draws import PARENT, pairs_of
from tractax.blocks.factors.estimates import Parameters
from tractax.blocks.factors.factor import refusal
from tractax.core.errors import ModelError, listing
from tractax.expfam import constraints
from tractax.expfam.conjugate.pairs import PAIRS
from tractax.expfam.distribution import require
from tractax.expfam.families.dice import Categorical, Die, Multinomial
from tractax.expfam.families.dirichlet import Dirichlet
from tractax.expfam.families.inverse_gaussian import InverseGaussian
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import LogNormal, Normal
from tractax.expfam.families.poisson import Poisson
from tractax.expfam.family import Family
from tractax.expfam.numerics.basics import Shape

Given = Mapping[str, Expression]


def matched(
    name: str, kind: type[Family], given: Given, latent: bool
) -> tuple[Given, dict[str, int]]:
    """The arguments, with a conjugate block under `PARENT`, and the rank of each parameter."""
    pairs, given, found = pairs_of(kind), _with_parent_named(kind, given), {}
    for key, x in sorted(given.items(), key=lambda item: item[0] != "probs"):
        pair = None if isinstance(x, Arithmetic) else pairs.get(x.kind)
        if (not x.kind and key != PARENT) or _is_built_in(kind, key, x):
            found[key] = x
        elif pair and pair.increment and (pair.over or PARENT) == key and PARENT not in found:
            found[PARENT] = x
        else:
            raise _not_conjugate(name, kind, key, x)
    if found.keys() != (needed := _needed(kind, found, latent)):
        over = PARENT in found and pairs[found[PARENT].kind].over
        needs, has = (
            [over if over and k == PARENT else k for k in sorted(x)] for x in (needed, found)
        )
        raise refusal(
            name, f"{kind.__name__} needs {listing(needs)}, not {listing(has) or 'nothing'}"
        )
    parent = found.get(PARENT)
    if latent and parent and (kind is InverseGaussian or isinstance(parent.kind, Parameters)):
        raise refusal(name, f"with {parent} as its parent, it must be observed")
    for key in (key for key, declared in kind._declared().items() if declared.known and latent):
        if key in found and found[key].gates():
            raise refusal(name, f"its {key} chooses the family, so no block can select it")
    sets = _sets(kind)
    for key, x in found.items():
        table = x.operands[0] if isinstance(x, Pick) else x
        if isinstance(table, Constant) and table.value.ndim >= sets[key].rank:
            require(sets[key], table.value, f"factor {name!r}: {key}")
    return found, {key: len(x.event) if x is parent else sets[key].rank for key, x in found.items()}


def _with_parent_named(kind: type[Family], given: Given) -> Given:
    """A parent that covers one parameter may come with that parameter's name or without."""
    if (parent := given.get(PARENT)) is None:
        return given
    pair = pairs_of(kind).get(Dirichlet if holds_probabilities(parent) else parent.kind)
    if not pair or not pair.over or pair.over in given:
        return given
    return {pair.over if key == PARENT else key: x for key, x in given.items()}


def _is_built_in(kind: type[Family], key: str, x: Expression) -> bool:
    """Whether a random parameter is one of those that need no entry among the conjugate pairs."""
    if kind in (Normal, LogNormal, MultivariateNormal):
        return key == "loc" and is_linear(x)
    if kind is Dirichlet:
        return key == "concentration" and isinstance(x, Sparse)
    return kind in (Categorical, Multinomial) and key == "probs" and holds_probabilities(x)


def _needed(kind: type[Family], found: Given, latent: bool) -> set[str]:
    if PARENT in found:
        optional = found.keys() & {"exposure"} if kind is Poisson else ()
        return {PARENT, *pairs_of(kind)[found[PARENT].kind].known, *optional}
    needed = set(kind._declared())
    if "probs" in found and "logits" in needed:
        needed ^= {"probs", "logits"}
        if kind is Multinomial and not latent:  # each row shows its own count
            needed -= {"total_count"} - found.keys()
    return needed


def _sets(kind: type[Family]) -> dict[str, constraints.Constraint]:
    sets = {key: declared.constraint for key, declared in kind._declared().items()}
    probs = constraints.simplex if issubclass(kind, Die) else constraints.unit_interval
    return {"probs": probs, "exposure": constraints.nonnegative, **sets}


def _not_conjugate(name: str, kind: type[Family], key: str, x: Expression) -> ModelError:
    pairs = PAIRS.get(kind, {}).items()
    options = ", or ".join(
        f"{prior.__name__} as its {pair.over or PARENT}" for prior, pair in pairs
    )
    return refusal(
        name,
        f"{kind.__name__} is not conjugate to {x} ({x.kind.__name__ if x.kind else 'known'}) as "
        f"its {key}. It takes {options or 'known parameters'}; anything else needs a "
        "Nonconjugate factor",
    )


def event_of(name: str, kind: type[Family], given: Given, ranks: Mapping[str, int]) -> Shape:
    items = {key: x.shape[max(len(x.shape) - ranks[key], 0) :] for key, x in given.items()}
    if kind is MultivariateNormal and "loc" in given:
        if not given["loc"].is_joint:
            raise refusal(
                name,
                f"it multiplies independent entries of {given['loc']} by each other; "
                "use Normal, or make them one MultivariateNormal",
            )
        items["loc"] = items["loc"] or next((shape[-1:] for shape in items.values() if shape), ())
    if kind is Multinomial:
        items.setdefault("total_count", ())
    if PARENT in given:
        if len(sizes := {size for shape in items.values() for size in shape}) > 1:
            raise refusal(name, f"its parameters differ in their sizes, {listing(sorted(sizes))}")
        return tuple(sizes) * kind.support.rank
    try:
        shapes = {key: jax.ShapeDtypeStruct(shape, np.float32) for key, shape in items.items()}
        return first_part(jax.eval_shape(lambda arrays: kind(**arrays), shapes).event_shape)
    except ModelError as error:
        raise refusal(name, str(error)) from None


def first_part(event: Any) -> Shape:
    """Of a joint family, the shape of the location."""
    return event[0] if event and isinstance(event[0], tuple) else event
