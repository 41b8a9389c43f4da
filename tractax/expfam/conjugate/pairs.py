"""Which priors are conjugate to which likelihoods, and what data does to each.

A prior that is an `Image` is worked on as its source, whose draws are called `θ` here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tractax.expfam.conjugate.student import MultivariateStudentT, StudentT, as_scalar, student
from tractax.expfam.distribution import Distribution, Value
from tractax.expfam.families.chances import log_odds
from tractax.expfam.families.coins import Bernoulli, Binomial, Geometric, NegativeBinomial
from tractax.expfam.families.dice import Categorical, Multinomial
from tractax.expfam.families.directional import VonMises, VonMisesFisher
from tractax.expfam.families.dirichlet import Beta, Dirichlet
from tractax.expfam.families.gamma import Exponential, Gamma, InverseGamma
from tractax.expfam.families.inverse_gaussian import InverseGaussian, misfit
from tractax.expfam.families.multivariate_normal import MultivariateNormal
from tractax.expfam.families.normal import DiagonalNormal, LogNormal, Normal
from tractax.expfam.families.normal_wishart import (
    MatrixNormalInverseWishart,
    NormalGamma,
    NormalInverseWishart,
)
from tractax.expfam.families.poisson import Poisson
from tractax.expfam.families.wishart import InverseWishart, Wishart
from tractax.expfam.family import Family, Statistics
from tractax.expfam.image import Image
from tractax.expfam.numerics.basics import Floats, over_excess, safe_log
from tractax.expfam.numerics.matrices import apply, inverse, outer, scaled
from tractax.expfam.numerics.vectors import Vector
from tractax.expfam.rows import Rows


class Seen(NamedTuple):
    """Data, with a member of the likelihood's family that holds the known parameters."""

    x: Value
    rows: Rows
    member: Any
    exposure: Floats | float


Update = Callable[[Any, Seen], Family]


class Pair(NamedTuple):
    """Attributes:
    known: The likelihood's parameters that the prior does not cover.
    likelihood: From `θ` and those.
    update: From the prior and data, the posterior.
    predictive: From the prior and the known parameters, where it has a name.
    moments: Otherwise, from the same, its mean and variance, where they are simple.
    """

    known: tuple[str, ...]
    likelihood: Callable[..., Family]
    update: Update
    predictive: Callable[..., Distribution] | None = None
    moments: Callable[..., tuple[Floats, Floats]] | None = None


def _adding(increment: Callable[[Seen], Statistics]) -> Update:
    """For a prior whose natural parameters are, up to sign and inversion, its usual ones."""
    return lambda prior, seen: prior._at(jax.tree.map(jnp.add, prior._natural(), increment(seen)))


def _for_gamma(terms: Callable[[Seen], tuple[Floats | float, Floats | float]]) -> Update:
    """`terms` are what one value adds to the concentration and to the rate."""

    def increment(seen: Seen) -> Statistics:
        concentration, rate = (seen.rows.sum(jnp.asarray(term)) for term in terms(seen))
        return concentration, -rate

    return _adding(increment)


@_adding
def _add_outcomes(seen: Seen) -> Vector:
    return jnp.stack([seen.rows.sum(count) for count in seen.member._outcomes(seen.x)], axis=-1)


@_adding
def _add_counts(seen: Seen) -> Vector:
    if isinstance(seen.member, Categorical):
        return seen.rows.histogram(seen.x, seen.member.logits.shape[-1])
    return seen.rows.sum(seen.x, 1)


@_adding
def _add_scatter(seen: Seen) -> Statistics:
    return seen.rows.weight / 2, -seen.rows.scatter(seen.x - seen.member.loc) / 2


@_adding
def _add_matrices(seen: Seen) -> Statistics:
    return seen.rows.sum(seen.member.df) / 2, -seen.rows.sum(seen.member._power(seen.x), 2) / 2


@_adding
def _add_directions(seen: Seen) -> Vector:
    return seen.rows.sum(seen.member.concentration[..., None] * seen.x, 1)


def _update_mean(prior: Normal, seen: Seen) -> Normal:
    own, each = 1 / prior.scale**2, 1 / seen.member.scale**2
    variance, loc = 1 / (own + seen.rows.sum(each)), prior.loc
    for _ in range(2):  # the second pass corrects the rounding of the first
        loc += variance * (own * (prior.loc - loc) + seen.rows.sum(each * (seen.x - loc)))
    return Normal(loc, jnp.sqrt(variance))


def _update_mean_vector(prior: MultivariateNormal, seen: Seen) -> MultivariateNormal:
    own, each = inverse(prior.covariance), inverse(seen.member.covariance)
    covariance, loc = inverse(own + seen.rows.sum(each, 2)), prior.loc
    for _ in range(2):  # likewise
        pull = apply(own, prior.loc - loc) + seen.rows.sum(apply(each, seen.x - loc), 1)
        loc += apply(covariance, pull)
    return MultivariateNormal(loc, covariance)


def _update_both(prior: MatrixNormalInverseWishart, seen: Seen) -> MatrixNormalInverseWishart:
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


def _student_of_both(prior: MatrixNormalInverseWishart) -> MultivariateStudentT:
    return student(prior.df, prior.scale, prior.loc[..., 0], 1 + 1 / prior.precision[..., 0, 0])


def _coin(kind: Callable[..., Family]) -> Callable[..., Family]:
    return lambda theta, **known: kind(logits=log_odds(theta[..., 0], theta[..., 1]), **known)


def _moments_of_counts(prior: Dirichlet, total_count: Floats) -> tuple[Vector, Vector]:
    trials, whole = total_count[..., None], prior.concentration.sum(axis=-1, keepdims=True)
    return trials * prior._mean(), trials * (trials + whole) * prior._variance()


def _moments_of_waiting(prior: Dirichlet, successes: Floats | float = 1.0) -> tuple[Floats, Floats]:
    a, b = jnp.unstack(prior.concentration, axis=-1)
    mean = over_excess(successes * b, a - 1)
    return mean, over_excess(mean * (successes + a - 1) * (a + b - 1) / (a - 1), a - 2)


def _moments_of_gamma(prior: Gamma, concentration: Floats | float = 1.0) -> tuple[Floats, Floats]:
    mean = over_excess(concentration * prior.rate, prior.concentration - 1)
    excess = (concentration + prior.concentration - 1) / concentration
    return mean, over_excess(mean**2 * excess, prior.concentration - 2)


def _through(image: type[Image], pair: Pair) -> Pair:
    """The pair for a change of variable of the likelihood."""

    def update(prior: Family, seen: Seen) -> Family:
        x, member = seen.member._backward(seen.x), seen.member._source()
        return pair.update(prior, seen._replace(x=x, member=member))

    return Pair(
        pair.known, lambda theta, **known: image._of(pair.likelihood(theta, **known)), update
    )


_MEAN = Pair(
    ("scale",),
    Normal,
    _update_mean,
    lambda prior, scale: Normal(prior.loc, jnp.hypot(prior.scale, scale)),
)
_PRECISION = Pair(
    ("loc",),
    lambda precision, loc: Normal(loc, jax.lax.rsqrt(precision)),
    _for_gamma(lambda seen: (0.5, (seen.x - seen.member.loc) ** 2 / 2)),
    lambda prior, loc: StudentT(2 * prior.concentration, loc, jax.lax.rsqrt(prior._mean())),
)
_BOTH = Pair(
    (),
    lambda theta: Normal(theta[0][..., 0, 0], jnp.sqrt(theta[1][..., 0, 0])),
    _update_both,
    lambda prior: as_scalar(_student_of_both(prior)),
)
_RATE = Pair(
    ("concentration",),
    lambda rate, concentration: Gamma(concentration, rate),
    _for_gamma(lambda seen: (seen.member.concentration, seen.x)),
    moments=_moments_of_gamma,
)
_DIRECTION = Pair(("concentration",), VonMisesFisher, _add_directions)
_OF_NORMAL = {Normal: _MEAN, Gamma: _PRECISION, InverseGamma: _PRECISION, NormalGamma: _BOTH}

PAIRS: dict[type[Family], dict[type[Family], Pair]] = {
    Bernoulli: {
        Beta: Pair((), _coin(Bernoulli), _add_outcomes, lambda p: _coin(Bernoulli)(p.concentration))
    },
    Binomial: {
        Beta: Pair(
            ("total_count",),
            _coin(Binomial),
            _add_outcomes,
            moments=lambda prior, total_count: jax.tree.map(
                lambda x: x[..., 0], _moments_of_counts(prior, total_count)
            ),
        )
    },
    Geometric: {Beta: Pair((), _coin(Geometric), _add_outcomes, moments=_moments_of_waiting)},
    NegativeBinomial: {
        Beta: Pair(
            ("successes",), _coin(NegativeBinomial), _add_outcomes, None, _moments_of_waiting
        )
    },
    Categorical: {Dirichlet: Pair((), Categorical, _add_counts, lambda p: Categorical(p._mean()))},
    Multinomial: {
        Dirichlet: Pair(
            ("total_count",),
            lambda probs, total_count: Multinomial(total_count, logits=safe_log(probs)),
            _add_counts,
            moments=_moments_of_counts,
        )
    },
    Poisson: {
        Gamma: Pair(
            (),
            lambda rate, exposure=1.0: Poisson(rate * exposure),
            _for_gamma(lambda seen: (seen.x, seen.exposure)),
            lambda prior, exposure=1.0: NegativeBinomial(
                prior.concentration, logits=jnp.log(prior.rate / exposure)
            ),
        )
    },
    Exponential: {
        Gamma: Pair(
            (), Exponential, _for_gamma(lambda seen: (1.0, seen.x)), None, _moments_of_gamma
        )
    },
    Gamma: {Gamma: _RATE},
    InverseGamma: {Gamma: _through(InverseGamma, _RATE)},
    InverseGaussian: {
        Gamma: Pair(
            ("loc",),
            lambda concentration, loc: InverseGaussian(loc, concentration),
            _for_gamma(lambda seen: (0.5, misfit(seen.x, seen.member.loc) / 2)),
        )
    },
    Normal: _OF_NORMAL,
    LogNormal: {prior: _through(LogNormal, pair) for prior, pair in _OF_NORMAL.items()},
    DiagonalNormal: {**_OF_NORMAL, DiagonalNormal: _MEAN},  # entry by entry
    MultivariateNormal: {
        MultivariateNormal: Pair(
            ("covariance",),
            MultivariateNormal,
            _update_mean_vector,
            lambda prior, covariance: MultivariateNormal(prior.loc, prior.covariance + covariance),
        ),
        Wishart: Pair(
            ("loc",),
            lambda precision, loc: MultivariateNormal(loc, inverse(precision)),
            _add_scatter,
            lambda prior, loc: student(prior.df, inverse(prior.scale), loc),
        ),
        InverseWishart: Pair(
            ("loc",),
            lambda covariance, loc: MultivariateNormal(loc, covariance),
            _add_scatter,
            lambda prior, loc: student(prior.df, prior.scale, loc),
        ),
        NormalInverseWishart: Pair(
            (),
            lambda theta: MultivariateNormal(theta[0][..., 0], theta[1]),
            _update_both,
            _student_of_both,
        ),
    },
    VonMises: {VonMises: _through(VonMises, _DIRECTION)},
    VonMisesFisher: {VonMisesFisher: _DIRECTION},
    Wishart: {InverseWishart: Pair(("df",), lambda scale, df: Wishart(df, scale), _add_matrices)},
    InverseWishart: {
        Wishart: Pair(("df",), lambda scale, df: InverseWishart(df, scale), _add_matrices)
    },
}
