"""The value at which `η·t(θ)` is greatest: the mode, in the coordinates of the statistics.

Unlike the mode of the density, it lies inside the support of every conjugate prior. It also turns
expectations into densities, which do not cancel: a log likelihood is `s(x)·t(θ)` plus a constant,
so its mean is its value at the peak, plus `s(x)` times the *excess* `E t(θ) - t(peak)`.
"""

from typing import Any, NamedTuple

from tractax.expfam.distribution import Value
from tractax.expfam.families.directional import VonMisesFisher
from tractax.expfam.families.dirichlet import Dirichlet
from tractax.expfam.families.gamma import Gamma
from tractax.expfam.families.normal_wishart import MatrixNormalInverseWishart
from tractax.expfam.families.wishart import InverseWishart, Wishart
from tractax.expfam.family import Statistics
from tractax.expfam.image import Image
from tractax.expfam.numerics.matrices import scaled


class Peak(NamedTuple):
    """Attributes:
    excess: About the family's location, with `None` for a zero. It is `None` as a whole for a
        family whose `value` is the mode of its density.
    """

    value: Value
    excess: Statistics


def peak(family: Any) -> Peak:
    if isinstance(family, Image):
        value, excess = peak(family._source())
        return Peak(family._forward(value), excess)
    if isinstance(family, Dirichlet):
        return Peak(family._mean(), -family._spreads())
    if isinstance(family, Gamma):
        mean, spread = family._moments()
        return Peak(mean, (-spread, None))
    if isinstance(family, Wishart | InverseWishart):
        return Peak(scaled(family.df**family._sign, family.scale), (-family._spread(), None))
    if isinstance(family, MatrixNormalInverseWishart):
        covariance, (excess, _) = peak(family._noise())
        return Peak((family.loc, covariance), (excess, None, None, family._moments()[2]))
    if isinstance(family, VonMisesFisher):
        return Peak(family._mode(), -family._sphere().complement[..., None] * family._mode())
    return Peak(family._mode(), None)
