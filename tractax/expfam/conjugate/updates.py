"""What data does to a conjugate prior.

As a function of `θ`, a log likelihood is `s(x)·t(θ)` plus a constant. The *increment* is the sum of
`s(x)` over rows. For a prior with a location, `t(θ)` is taken about the `loc` of `Seen.member`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tractax.expfam.distribution import Value
from tractax.expfam.families.dice import Categorical
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import Normal
from tractax.expfam.families.normal_wishart import MatrixNormalInverseWishart
from tractax.expfam.family import Family, Statistics
from tractax.expfam.numerics import grids
from tractax.expfam.numerics.basics import Floats
from tractax.expfam.numerics.matrices import Matrix, apply, inverse, outer, scaled
from tractax.expfam.numerics.vectors import Vector
from tractax.expfam.rows import Rows


class Seen(NamedTuple):
    """Data, with a member of the likelihood's family that holds the known parameters.

    Attributes:
        blur: For a normal likelihood, the variance or covariance of `x - loc` if it is uncertain.
    """

    x: Value
    rows: Rows
    member: Any
    exposure: Floats | float = 1.0
    blur: Floats | None = None

    def squares(self) -> Floats:
        """Of each scalar's distance from `loc`."""
        return (self.x - self.member.loc) ** 2 + (0 if self.blur is None else self.blur)

    def sums(self) -> tuple[Vector, Matrix]:
        """Of vectors' distances from `loc`, and of their outer products."""
        x, rows, loc = self.x, self.rows, self.member.loc
        if grids.is_grid(loc, x) and rows.shape == loc.shape[:-1]:
            first, second = grids.sums(rows.weights, loc, x)
        else:
            first, second = rows.sum(x - loc, 1), rows.scatter(x - loc)
        return first, second if self.blur is None else second + rows.sum(self.blur, 2)


Increment = Callable[[Seen], Statistics]
Update = Callable[[Any, Seen], Family]


def for_gamma(terms: Callable[[Seen], tuple[Floats | float, Floats | float]]) -> Increment:
    """`terms` are what one value adds to the concentration and to the rate."""

    def increment(seen: Seen) -> Statistics:
        concentration, rate = (seen.rows.sum(jnp.asarray(term)) for term in terms(seen))
        return concentration, -rate

    return increment


def outcomes(seen: Seen) -> Vector:
    return jnp.stack([seen.rows.sum(count) for count in seen.member._outcomes(seen.x)], axis=-1)


def counts(seen: Seen) -> Vector:
    if isinstance(seen.member, Categorical):
        return seen.rows.histogram(seen.x, seen.member.logits.shape[-1])
    return seen.rows.sum(seen.x, 1)


def scatter(seen: Seen) -> Statistics:
    return seen.rows.weight / 2, -seen.sums()[1] / 2


def both(seen: Seen) -> Statistics:
    half = seen.rows.weight / 2
    if seen.member.event_shape:
        first, second = seen.sums()
    else:
        weighted = seen.rows.weights * (distances := seen.x - seen.member.loc)
        first, second = seen.rows.pooled(weighted), seen.rows.pooled(weighted * distances)
        second += 0 if seen.blur is None else seen.rows.sum(seen.blur)
        first, second = first[..., None], second[..., None, None]
    return half, -second / 2, first[..., None], -half[..., None, None]


def matrices(seen: Seen) -> Statistics:
    return seen.rows.sum(seen.member.df) / 2, -seen.rows.sum(seen.member._power(seen.x), 2) / 2


def directions(seen: Seen) -> Vector:
    return seen.rows.sum(seen.member.concentration[..., None] * seen.x, 1)


# A prior with a location may lie far from the data, so its posterior is found about its own mean.


def update_mean(prior: Normal, seen: Seen) -> Normal:
    own, each = 1 / prior.scale**2, 1 / seen.member.scale**2
    variance, loc = 1 / (own + seen.rows.sum(each)), prior.loc
    for _ in range(2):  # the second pass corrects the rounding of the first
        loc += variance * (own * (prior.loc - loc) + seen.rows.sum(each * (seen.x - loc)))
    return Normal(loc, jnp.sqrt(variance))


def update_mean_vector(prior: MultivariateNormal, seen: Seen) -> MultivariateNormal:
    own, each = inverse(prior.covariance), inverse(seen.member.covariance)
    covariance, loc = inverse(own + seen.rows.sum(each, 2)), prior.loc
    for _ in range(2):  # likewise
        pull = apply(own, prior.loc - loc) + seen.rows.sum(apply(each, seen.x - loc), 1)
        loc += apply(covariance, pull)
    return MultivariateNormal(loc, covariance)


def update_both(prior: MatrixNormalInverseWishart, seen: Seen) -> MatrixNormalInverseWishart:
    rows, own, loc = seen.rows, prior.precision[..., 0, 0], prior.loc[..., 0]
    x = seen.x if seen.member.event_shape else seen.x[..., None]
    count = own + rows.weight

    def pull(centre: Vector) -> Vector:
        return own[..., None] * (loc - centre) + rows.sum(x - centre, 1)

    # Sums are taken about the posterior's own mean, where they do not cancel.
    centre = loc
    for _ in range(2):
        centre = jax.lax.stop_gradient(centre + pull(centre) / count[..., None])
    step, shift = pull(centre) / count[..., None], loc - centre
    squares = rows.scatter(x - centre) + scaled(own, outer(shift, shift))
    loc, scale = centre + step, prior.scale + (squares - scaled(count, outer(step, step)))
    return type(prior)(loc[..., None], count[..., None, None], prior.df + rows.weight, scale)
