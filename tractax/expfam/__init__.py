"""Exponential families, their conjugate pairs, and natural gradients."""

from tractax.expfam import constraints
from tractax.expfam.conjugate.bayes import (
    log_marginal_likelihood,
    map_estimate,
    posterior,
    predictive,
)
from tractax.expfam.conjugate.regression import LinearRegression
from tractax.expfam.distribution import parameter
from tractax.expfam.families.coins import Bernoulli, Binomial, Geometric, NegativeBinomial
from tractax.expfam.families.dice import Categorical, Multinomial
from tractax.expfam.families.directional import VonMises, VonMisesFisher
from tractax.expfam.families.dirichlet import Beta, Dirichlet
from tractax.expfam.families.gamma import Exponential, Gamma, InverseGamma
from tractax.expfam.families.inverse_gaussian import InverseGaussian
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
from tractax.expfam.optimisation.natural import (
    natural_gradient,
    scale_by_inverse_fisher,
    step_in_natural_parameters,
)

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "DiagonalNormal",
    "Dirichlet",
    "Exponential",
    "Family",
    "Gamma",
    "Geometric",
    "InverseGamma",
    "InverseGaussian",
    "InverseWishart",
    "LinearRegression",
    "LogNormal",
    "MatrixNormalInverseWishart",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalGamma",
    "NormalInverseWishart",
    "Poisson",
    "VonMises",
    "VonMisesFisher",
    "Wishart",
    "constraints",
    "log_marginal_likelihood",
    "map_estimate",
    "natural_gradient",
    "parameter",
    "posterior",
    "predictive",
    "scale_by_inverse_fisher",
    "step_in_natural_parameters",
]
