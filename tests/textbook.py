"""Each family as textbooks write it, in 60 digits, where cancellation does no harm.

A family is `(natural, log_partition, statistics, log_base)`. Its KL divergence and entropy follow
by numerical differentiation.
"""

from typing import NamedTuple

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 60
log, lgamma, LOG_2PI = mp.log, mp.loggamma, mp.log(2 * mp.pi)


class Form(NamedTuple):
    natural: object
    log_partition: object
    statistics: object
    log_base: object = None


def exact(x):
    x = np.asarray(x, float)
    return mp.matrix(x.tolist()) if x.ndim else mp.mpf(float(x))


def dot(first, second):
    return sum(
        sum(a * b for a, b in zip(x, y, strict=True)) if isinstance(x, mp.matrix) else x * y
        for x, y in zip(first, second, strict=True)
    )


def log_det(matrix):
    return log(mp.det(matrix))


def log_gamma_d(a, size):
    return size * (size - 1) / 4 * log(mp.pi) + sum(lgamma(a - mp.mpf(i) / 2) for i in range(size))


def log_sum_exp(logits):
    return log(sum(map(mp.exp, logits)))


def on_sphere(eta):
    order, kappa = mp.mpf(len(eta)) / 2 - 1, mp.norm(eta)
    return (
        (order + 1) * LOG_2PI + log(mp.besseli(order, kappa, maxterms=10**6)) - order * log(kappa)
    )


def gamma(a, b):
    return lgamma(a) - a * log(b)


def wishart(half_df, half_precision):
    return log_gamma_d(half_df, half_precision.rows) - half_df * log_det(half_precision)


def normal(first, second):
    return -(first**2) / (4 * second) + log(-mp.pi / second) / 2


def joint_natural(loc, precision, df, scale):
    power = (df + loc.rows + loc.cols + 1) / 2
    return power, -(scale + loc * precision * loc.T) / 2, loc * precision, -precision / 2


def joint(power, square, pulled, precision):
    rows, columns = pulled.rows, pulled.cols
    noise = -square + pulled * (precision**-1) * pulled.T / 4
    weights = rows * (columns * LOG_2PI - log_det(-2 * precision)) / 2
    return wishart(power - mp.mpf(rows + columns + 1) / 2, noise) + weights


def joint_statistics(weights, covariance):
    inverse = covariance**-1
    return log_det(inverse), inverse, inverse * weights, weights.T * inverse * weights


def unit(vector):
    return vector / mp.norm(vector)


def circle(angle):
    return mp.matrix([mp.cos(angle), mp.sin(angle)])


def binomial(n):
    return Form(
        lambda logits: [logits],
        lambda eta: n * log(1 + mp.exp(eta)),
        lambda x: [x],
        lambda x: log(mp.binomial(n, x)),
    )


def waiting(r):
    return Form(
        lambda logits: [-log(1 + mp.exp(logits))],
        lambda eta: -r * log(1 - mp.exp(eta)),
        lambda x: [x],
        lambda x: lgamma(x + r) - lgamma(r) - lgamma(x + 1),
    )


def multinomial(n):
    return Form(
        lambda logits: [logits],
        lambda eta: n * log_sum_exp(eta),
        lambda x: [x],
        lambda x: lgamma(n + 1) - sum(lgamma(k + 1) for k in x),
    )


NORMAL = Form(lambda m, s: (m / s**2, -1 / (2 * s**2)), normal, lambda x: (x, x**2))
FORMS = {
    "Bernoulli": binomial(1)._replace(log_base=None),
    "Geometric": waiting(1)._replace(log_base=None),
    "Binomial": binomial,
    "NegativeBinomial": waiting,
    "Multinomial": multinomial,
    "Categorical": Form(
        lambda logits: [logits], log_sum_exp, lambda x: [mp.matrix(np.eye(3)[int(x)].tolist())]
    ),
    "Poisson": Form(lambda rate: [log(rate)], mp.exp, lambda x: [x], lambda x: -lgamma(x + 1)),
    "Exponential": Form(lambda rate: [-rate], lambda eta: -log(-eta), lambda x: [x]),
    "Gamma": Form(lambda a, b: (a - 1, -b), lambda a, b: gamma(a + 1, -b), lambda x: (log(x), x)),
    "InverseGamma": Form(
        lambda a, b: (-a - 1, -b), lambda a, b: gamma(-a - 1, -b), lambda x: (log(x), 1 / x)
    ),
    # The power of x is a statistic here, whose parameter never changes, so that h is one.
    "InverseGaussian": Form(
        lambda m, c: (-c / (2 * m**2), -c / 2, mp.mpf(-1.5)),
        lambda a, b, p: log(2 * mp.besselk(p + 1, 2 * mp.sqrt(a * b))) + (p + 1) / 2 * log(b / a),
        lambda x: (x, 1 / x, log(x)),
    ),
    "Beta": Form(
        lambda a, b: (a - 1, b - 1),
        lambda a, b: log(mp.beta(a + 1, b + 1)),
        lambda x: (log(x), log(1 - x)),
    ),
    "Dirichlet": Form(
        lambda a: [a - 1],
        lambda eta: sum(map(lgamma, eta + 1)) - lgamma(sum(eta + 1)),
        lambda x: [(x / sum(x)).apply(log)],
    ),
    "Normal": NORMAL,
    "LogNormal": Form(
        lambda m, s: (m / s**2 - 1, -1 / (2 * s**2)),
        lambda first, second: normal(first + 1, second),
        lambda x: (log(x), log(x) ** 2),
    ),
    "DiagonalNormal": Form(
        lambda m, s: [eta for pair in map(NORMAL.natural, m, s, strict=True) for eta in pair],
        lambda *eta: sum(map(normal, eta[::2], eta[1::2], strict=True)),
        lambda x: [t for pair in map(NORMAL.statistics, x) for t in pair],
    ),
    "MultivariateNormal": Form(
        lambda m, c: (c**-1 * m, -(c**-1) / 2),
        lambda h, j: -(h.T * j**-1 * h)[0] / 4 + (len(h) * LOG_2PI - log_det(-2 * j)) / 2,
        lambda x: (x, x * x.T),
    ),
    "VonMises": Form(lambda loc, k: [k * circle(loc)], on_sphere, lambda x: [circle(x)]),
    "VonMisesFisher": Form(lambda d, k: [k * unit(d)], on_sphere, lambda x: [unit(x)]),
    "Wishart": Form(
        lambda df, s: ((df - s.rows - 1) / 2, -(s**-1) / 2),
        lambda a, b: wishart(a + mp.mpf(b.rows + 1) / 2, -b),
        lambda x: (log_det(x), x),
    ),
    "InverseWishart": Form(
        lambda df, s: ((df + s.rows + 1) / 2, -s / 2),
        lambda a, b: wishart(a - mp.mpf(b.rows + 1) / 2, -b),
        lambda x: (-log_det(x), x**-1),
    ),
    "NormalGamma": Form(
        lambda m, n, a, b: (a - 0.5, -b - n * m**2 / 2, n * m, -n / 2),
        lambda a, b, h, j: gamma(a + 0.5, -b + h**2 / (4 * j)) + log(-mp.pi / j) / 2,
        lambda mean, tau: (log(tau), tau, tau * mean, tau * mean**2),
    ),
    "NormalInverseWishart": Form(
        lambda m, n, df, s: joint_natural(m, mp.matrix([n]), df, s), joint, joint_statistics
    ),
    "MatrixNormalInverseWishart": Form(joint_natural, joint, joint_statistics),
}


class Member:
    def __init__(self, name, parameters):
        self.form, parameters = FORMS[name], list(map(exact, parameters))
        if not isinstance(self.form, Form):
            self.form = self.form(parameters.pop(0))
        self.natural = self.form.natural(*parameters)
        self.log_partition = self.form.log_partition(*self.natural)

    def slope(self, direction):
        def at(t):
            moved = [eta + t * d for eta, d in zip(self.natural, direction, strict=True)]
            return self.form.log_partition(*moved)

        step = mp.mpf(10) ** -28
        return (at(step) - at(-step)) / (2 * step)

    def log_prob(self, *x):
        x = list(map(exact, x))
        base = self.form.log_base(*x) if self.form.log_base else 0
        return float(dot(self.natural, self.form.statistics(*x)) + base - self.log_partition)

    def entropy(self):
        """For a family whose base measure is one."""
        return float(self.log_partition - self.slope(self.natural))

    def kl(self, other):
        step = [b - a for a, b in zip(self.natural, other.natural, strict=True)]
        return float(other.log_partition - self.log_partition - self.slope(step))
