"""Against 60 digits on the same float32 inputs, over parameters from 1e-3 to 1e6."""

import os

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

import tractax as tx
from tests import textbook
from tractax import expfam as ef

COUNT = int(os.environ.get("TRACTAX_CASES", 60))


class Draw:
    """Parameters for COUNT members. With `near`, the same ones moved by 1e-6 to 1 relative."""

    def __init__(self, near=False, high=6, far=1e6):
        self.rng, self.moves = np.random.default_rng(0), np.random.default_rng(1)
        self.step = 10 ** self.moves.uniform(-6, 0.3, COUNT) * near
        self.high, self.far = high, far

    def _moved(self, shape):
        return (self.step * self.moves.normal(size=(*shape[::-1], COUNT))).T

    def positive(self, *shape, high=6):
        powers = np.clip(self.rng.uniform(-4, high + 1, (COUNT, *shape)), -3, high)
        return 10**powers * np.exp(self._moved(shape))

    def concentration(self, *shape):
        return self.positive(*shape, high=self.high)

    def normal(self, *shape):
        return self.rng.normal(size=(COUNT, *shape)) + self._moved(shape)

    def loc(self, scale):
        """Up to `far` scales from zero."""
        size = self.far * 10 ** -self.rng.uniform(0, np.log10(self.far) + 1, scale.shape)
        return scale * (size * self.rng.choice([-1, 1], scale.shape) + self._moved(scale.shape[1:]))

    def count(self):
        return np.ceil(10 ** self.rng.uniform(-0.5, self.high, COUNT))

    def fixed(self):
        return 10 ** self.rng.uniform(-3, self.high, COUNT)

    def direction(self, size):
        vectors = self.normal(size)
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    def matrix(self, size):
        """With a condition number of up to 1e3."""
        rotations = np.linalg.qr(self.rng.normal(size=(COUNT, size, size)))[0]
        values = 1e3 ** (
            np.linspace(0, 1, size) * np.minimum(1, self.rng.uniform(0, 2, (COUNT, 1)))
        )
        values = values * np.exp(self._moved((size,)) / 4) * self.positive(1, high=3)
        matrices = (rotations * values[:, None]) @ rotations.mT
        return (matrices + matrices.mT) / 2


def normal(kind, draw, *shape):
    scale = draw.positive(*shape)
    return kind(draw.loc(scale), scale)


def log_normal(draw):
    scale = draw.positive(high=6 if draw.far > 100 else 3)
    return ef.LogNormal(np.clip(draw.loc(scale), -50, 50), scale)


def inverse_gaussian(draw):
    loc = draw.positive()
    return ef.InverseGaussian(
        loc, draw.positive() if draw.high == 6 else loc * draw.concentration()
    )


def multivariate_normal(draw, size):
    covariance = draw.matrix(size)
    return ef.MultivariateNormal(draw.loc(least_scale(covariance, size)), covariance)


def least_scale(covariance, *shape):
    """So that a mean is within so many scales of zero in every direction."""
    least = np.sqrt(np.linalg.eigvalsh(covariance)[:, 0] / np.prod(shape))
    return (least * np.ones((*shape[::-1], COUNT))).T


def normal_gamma(draw):
    count, a, b = draw.positive(), draw.concentration(), draw.positive()
    return ef.NormalGamma(draw.loc(np.sqrt(b / a / count)), count, a, b)


def normal_inverse_wishart(draw):
    count, df, scale = draw.positive(), 2 + draw.concentration(), draw.matrix(3)
    loc = draw.loc(least_scale(scale, 3) / np.sqrt(df * count)[:, None])
    return ef.NormalInverseWishart(loc, count, df, scale)


def matrix_normal(draw):
    precision, df, scale = draw.matrix(3), 1 + draw.concentration(), draw.matrix(2)
    unit = (
        least_scale(scale, 2, 3) / np.sqrt(df * np.linalg.eigvalsh(precision)[:, -1])[:, None, None]
    )
    return ef.MatrixNormalInverseWishart(draw.loc(unit), precision, df, scale)


CASES = {
    "Bernoulli": lambda d: ef.Bernoulli(logits=4 * d.normal()),
    "Binomial": lambda d: ef.Binomial(d.count(), logits=3 * d.normal()),
    "Geometric": lambda d: ef.Geometric(logits=4 * d.normal()),
    "NegativeBinomial": lambda d: ef.NegativeBinomial(d.fixed(), logits=2 * d.normal()),
    "Categorical": lambda d: ef.Categorical(logits=4 * d.normal(3)),
    "Multinomial": lambda d: ef.Multinomial(d.count(), logits=2 * d.normal(3)),
    "Poisson": lambda d: ef.Poisson(d.positive()),
    "Exponential": lambda d: ef.Exponential(d.positive()),
    "Gamma": lambda d: ef.Gamma(d.concentration(), d.positive()),
    "InverseGamma": lambda d: ef.InverseGamma(d.concentration(), d.positive()),
    "InverseGaussian": inverse_gaussian,
    "Beta": lambda d: ef.Beta(d.concentration(), d.concentration()),
    "Dirichlet": lambda d: ef.Dirichlet(d.concentration(5)),
    "Normal": lambda d: normal(ef.Normal, d),
    "LogNormal": log_normal,
    "DiagonalNormal": lambda d: normal(ef.DiagonalNormal, d, 2),
    "MultivariateNormal": lambda d: multivariate_normal(d, 3),
    "MultivariateNormal 6": lambda d: multivariate_normal(d, 6),
    "VonMises": lambda d: ef.VonMises(d.normal(), d.concentration()),
    "VonMisesFisher": lambda d: ef.VonMisesFisher(d.direction(3), d.concentration()),
    "VonMisesFisher 64": lambda d: ef.VonMisesFisher(d.direction(64), d.concentration()),
    "Wishart": lambda d: ef.Wishart(2 + d.concentration(), d.matrix(3)),
    "InverseWishart": lambda d: ef.InverseWishart(4 + d.concentration(), d.matrix(5)),
    "NormalGamma": normal_gamma,
    "NormalInverseWishart": normal_inverse_wishart,
    "MatrixNormalInverseWishart": matrix_normal,
}
cases = pytest.mark.parametrize("case", CASES)


def rows(tree):
    return list(zip(*map(np.asarray, jax.tree.leaves(tree)), strict=True))


def exactly(family):
    return [textbook.Member(type(family).__name__, row) for row in rows(family)]


def assert_within(ours, theirs, relative, absolute, family):
    errors = abs(np.asarray(ours) - theirs) / np.maximum(
        absolute, relative * abs(np.asarray(theirs))
    )
    worst = np.argmax(np.where(np.isnan(errors), np.inf, errors))
    assert errors[worst] <= 1, f"{ours[worst]} for {theirs[worst]} at {family[worst]}"


def summed_entropy(name, count, logits):
    """For a count, by SciPy in doubles."""
    count, probs = float(count), np.exp(logits, dtype=float)
    if name == "Multinomial":
        parts = [stats.binom(count, p) for p in probs / probs.sum()]
        log_factorials = sum(expected(part, lambda k: gammaln(k + 1)) for part in parts)
        return count * stats.entropy(probs) + log_factorials - gammaln(count + 1)
    kind = {"Binomial": stats.binom, "NegativeBinomial": stats.nbinom}.get(name)
    frozen = kind(count, probs / (1 + probs)) if kind else stats.poisson(count)
    return expected(frozen, lambda k: -frozen.logpmf(k))


def expected(frozen, function):
    counts = np.arange(max(frozen.ppf(1e-14) - 1, 0), frozen.isf(1e-14) + 1)
    return frozen.pmf(counts) @ function(counts) / frozen.pmf(counts).sum()


def is_regular(family, x):
    """Draws that float32 holds: inside the support, and for matrices conditioned up to 1e3."""
    flags = np.ones(COUNT, bool)
    for part, constraint in zip(*map(jax.tree.leaves, (x, family.support)), strict=True):
        part = np.asarray(part, float)
        flags &= np.isfinite(part).reshape(COUNT, -1).all(axis=1)
        if constraint is ef.constraints.positive_definite:
            values = np.linalg.eigvalsh(np.where(flags[:, None, None], part, 1))
            flags &= (values[:, 0] > 1e-30) & (values[:, -1] < 1.5e3 * values[:, 0])
        elif constraint.description != ef.constraints.count.description:
            flags &= (abs(part) > 1e-30).reshape(COUNT, -1).all(axis=1)
    return flags & (np.asarray(x) < 1) if isinstance(family, ef.Beta) else flags


@pytest.mark.optimised
@cases
def test_densities_entropies_and_divergences(case):
    p, near = CASES[case](Draw()), CASES[case](Draw(near=True))
    name, members = type(p).__name__, exactly(p)
    far = p._mapped(lambda n, x: x if n in p._known() else x[::-1])

    for source in (p, near, far):
        x = tx.sample(jax.random.key(0), source)
        kept = np.flatnonzero(is_regular(p, x))
        assert len(kept) > COUNT / 6
        values = rows(x)
        right = [members[i].log_prob(*values[i]) for i in kept]
        assert_within(np.asarray(tx.log_prob(p, x))[kept], right, 1e-3, 1e-3, p[kept])

    if members[0].form.log_base is None:
        right = [member.entropy() for member in members]
    else:
        right = [summed_entropy(name, row[0], row[-1] * (name != "Poisson")) for row in rows(p)]
    assert_within(tx.entropy(p), right, 1e-3, 1e-3, p)

    for q in (near, far):
        divergences = np.asarray(tx.kl(p, q))
        assert (divergences >= 0).all()
        right = list(map(textbook.Member.kl, members, exactly(q), strict=True))
        assert_within(divergences, right, 1e-3, 1e-6, p)
    assert (np.asarray(tx.kl(p, p)) < 1e-9).all()


@pytest.mark.optimised
@cases
def test_round_trips_through_mean_parameters(case):
    p = CASES[case](Draw(high=3, far=100))
    back = type(p).from_mean_parameters(p.mean_parameters, **p._known())
    if hasattr(p, "probs"):
        np.testing.assert_allclose(back.probs, p.probs, rtol=1e-3)
    for name in p._declared().keys() - {"logits"}:
        ours, right = (np.asarray(getattr(d, name)).reshape(COUNT, -1) for d in (back, p))
        if name == "loc" and isinstance(p, ef.VonMises):
            ours = right + np.angle(np.exp(1j * (ours - right)))
        each = isinstance(p, ef.Dirichlet | ef.DiagonalNormal)
        errors = abs(ours - right) / abs(right if each else abs(right).max(axis=1, keepdims=True))
        assert_within(errors.max(axis=1), np.zeros(COUNT), 0, 1e-3, p)


@cases
def test_beyond_float32_the_result_has_the_given_mean_parameters(case):
    p = CASES[case](Draw())
    given = p.mean_parameters
    found = type(p).from_mean_parameters(given, **p._known()).mean_parameters
    for ours, right in zip(*map(jax.tree.leaves, (found, given)), strict=True):
        ours, right = (np.asarray(x).reshape(COUNT, -1) for x in (ours, right))
        sizes = np.maximum(abs(right).max(axis=1), isinstance(given, tuple) * 1.0)
        assert_within(abs(ours - right).max(axis=1) / sizes, np.zeros(COUNT), 0, 1e-3, p)
