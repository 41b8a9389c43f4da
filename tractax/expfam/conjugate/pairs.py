"""Which priors are conjugate to which likelihoods, and how each pair predicts.

A prior that is an `Image` is worked on as its source, whose draws are called `θ` here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tractax.expfam.conjugate import updates
from tractax.expfam.conjugate.student import MultivariateStudentT, StudentT, as_scalar, student
from tractax.expfam.conjugate.updates import Increment, Seen, Update, for_gamma
from tractax.expfam.distribution import Distribution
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
from tractax.expfam.family import Family
from tractax.expfam.numerics.basics import Floats, over_excess, safe_log
from tractax.expfam.numerics.matrices import inverse
from tractax.expfam.numerics.vectors import Vector


class Pair(NamedTuple):
    """Attributes:
    over: The name of the parameter that the prior covers, or `None` if it covers several.
    known: The likelihood's parameters that it does not cover.
    likelihood: From `θ` and those.
    increment: What data adds to the prior's natural parameters.
    predictive: From the prior and the known parameters, where it has a name.
    moments: Otherwise, from the same, its mean and variance, where they are simple.
    update: From the prior and data, the posterior, where adding an increment would lose digits.
    source: For a likelihood that is an `Image`, the pair of its source.
    """

    over: str | None
    known: tuple[str, ...]
    likelihood: Callable[..., Family]
    increment: Increment | None
    predictive: Callable[..., Distribution] | None = None
    moments: Callable[..., tuple[Floats, Floats]] | None = None
    update: Update | None = None
    source: Pair | None = None

    def posterior(self, prior: Any, seen: Seen) -> Family:
        if self.update:
            return self.update(prior, seen)
        return prior._at(jax.tree.map(jnp.add, prior._natural(), self.increment(seen)))  # pyright: ignore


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


def _through(image: Any, pair: Pair, over: str | None = None) -> Pair:
    """The pair for a change of variable of the likelihood."""

    def source(seen: Seen) -> Seen:
        return seen._replace(x=seen.member._backward(seen.x), member=seen.member._source())

    return Pair(
        over or pair.over,
        pair.known,
        lambda theta, **known: image._of(pair.likelihood(theta, **known)),
        (increment := pair.increment) and (lambda seen: increment(source(seen))),
        update=lambda prior, seen: pair.posterior(prior, source(seen)),
        source=pair,
    )


def _of_coin(kind: type[Family], *known: str, **rest: Any) -> dict[type[Family], Pair]:
    return {Beta: Pair("probs", known, _coin(kind), updates.outcomes, **rest)}


_MEAN = Pair(
    "loc",
    ("scale",),
    Normal,
    None,
    lambda prior, scale: Normal(prior.loc, jnp.hypot(prior.scale, scale)),
    update=updates.update_mean,
)
_PRECISION = Pair(
    "precision",
    ("loc",),
    lambda precision, loc: Normal(loc, jax.lax.rsqrt(precision)),
    for_gamma(lambda seen: (0.5, seen.squares() / 2)),
    lambda prior, loc: StudentT(2 * prior.concentration, loc, jax.lax.rsqrt(prior._mean())),
)
_BOTH = Pair(
    None,
    (),
    lambda theta: Normal(theta[0][..., 0, 0], jnp.sqrt(theta[1][..., 0, 0])),
    updates.both,
    lambda prior: as_scalar(_student_of_both(prior)),
    update=updates.update_both,
)
_RATE = Pair(
    "rate",
    ("concentration",),
    lambda rate, concentration: Gamma(concentration, rate),
    for_gamma(lambda seen: (seen.member.concentration, seen.x)),
    moments=_moments_of_gamma,
)
_DIRECTION = Pair("direction", ("concentration",), VonMisesFisher, updates.directions)
_OF_NORMAL = {
    Normal: _MEAN,
    Gamma: _PRECISION,
    InverseGamma: _PRECISION._replace(over="variance"),
    NormalGamma: _BOTH,
}

PAIRS: dict[type[Family], dict[type[Family], Pair]] = {
    Bernoulli: _of_coin(Bernoulli, predictive=lambda prior: _coin(Bernoulli)(prior.concentration)),
    Binomial: _of_coin(
        Binomial,
        "total_count",
        moments=lambda prior, total_count: jax.tree.map(
            lambda x: x[..., 0], _moments_of_counts(prior, total_count)
        ),
    ),
    Geometric: _of_coin(Geometric, moments=_moments_of_waiting),
    NegativeBinomial: _of_coin(NegativeBinomial, "successes", moments=_moments_of_waiting),
    Categorical: {
        Dirichlet: Pair("probs", (), Categorical, updates.counts, lambda p: Categorical(p._mean()))
    },
    Multinomial: {
        Dirichlet: Pair(
            "probs",
            ("total_count",),
            lambda probs, total_count: Multinomial(total_count, logits=safe_log(probs)),
            updates.counts,
            moments=_moments_of_counts,
        )
    },
    Poisson: {
        Gamma: Pair(
            "rate",
            (),
            lambda rate, exposure=1.0: Poisson(rate * exposure),
            for_gamma(lambda seen: (seen.x, seen.exposure)),
            lambda prior, exposure=1.0: NegativeBinomial(
                prior.concentration, logits=jnp.log(prior.rate / exposure)
            ),
        )
    },
    Exponential: {
        Gamma: Pair(
            "rate", (), Exponential, for_gamma(lambda seen: (1.0, seen.x)), None, _moments_of_gamma
        )
    },
    Gamma: {Gamma: _RATE},
    InverseGamma: {Gamma: _through(InverseGamma, _RATE, "scale")},
    InverseGaussian: {
        Gamma: Pair(
            "concentration",
            ("loc",),
            lambda concentration, loc: InverseGaussian(loc, concentration),
            for_gamma(lambda seen: (0.5, misfit(seen.x, seen.member.loc) / 2)),
        )
    },
    Normal: _OF_NORMAL,
    LogNormal: {prior: _through(LogNormal, pair) for prior, pair in _OF_NORMAL.items()},
    DiagonalNormal: {**_OF_NORMAL, DiagonalNormal: _MEAN},  # entry by entry
    MultivariateNormal: {
        MultivariateNormal: Pair(
            "loc",
            ("covariance",),
            MultivariateNormal,
            None,
            lambda prior, covariance: MultivariateNormal(prior.loc, prior.covariance + covariance),
            update=updates.update_mean_vector,
        ),
        Wishart: Pair(
            "precision",
            ("loc",),
            lambda precision, loc: MultivariateNormal(loc, inverse(precision)),
            updates.scatter,
            lambda prior, loc: student(prior.df, inverse(prior.scale), loc),
        ),
        InverseWishart: Pair(
            "covariance",
            ("loc",),
            lambda covariance, loc: MultivariateNormal(loc, covariance),
            updates.scatter,
            lambda prior, loc: student(prior.df, prior.scale, loc),
        ),
        NormalInverseWishart: Pair(
            None,
            (),
            lambda theta: MultivariateNormal(theta[0][..., 0], theta[1]),
            updates.both,
            _student_of_both,
            update=updates.update_both,
        ),
    },
    VonMises: {VonMises: _through(VonMises, _DIRECTION, "loc")},
    VonMisesFisher: {VonMisesFisher: _DIRECTION},
    Wishart: {
        InverseWishart: Pair(
            "scale", ("df",), lambda scale, df: Wishart(df, scale), updates.matrices
        )
    },
    InverseWishart: {
        Wishart: Pair(
            "scale", ("df",), lambda scale, df: InverseWishart(df, scale), updates.matrices
        )
    },
}
