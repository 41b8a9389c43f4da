"""Factor graphs whose log potentials are weighted sums of features."""

from collections.abc import Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from tractax.core.arrays import Indices, as_floats, is_traced, take
from tractax.core.errors import ModelError, QueryError, counted, listing
from tractax.core.frozen import Frozen
from tractax.core.variables import Declaration, Domain
from tractax.graphs.factor_graph import Scopes, Table, checked_factors
from tractax.graphs.model import GraphicalModel, as_table
from tractax.graphs.structure import Factors, Structure, assemble


class Features(Frozen):
    """A sparse matrix: `values[i]` is feature `columns[i]` at the parameter `rows[i]`."""

    names: tuple[str, ...]
    rows: Indices
    columns: Indices
    values: Float[np.ndarray, " terms"]


class LogLinear(GraphicalModel):
    """The log weight of a joint state is `Σ weight * feature`. The one leaf holds the weights.

    So the gradient of `log_partition` is the mean of each feature, and `tx.fit` learns the weights.
    """

    structure: Structure = eqx.field(static=True)
    parameters: Float[Array, " features"]
    features: Features = eqx.field(static=True)
    normalised: ClassVar[bool] = False

    @staticmethod
    def from_features(
        variables: Declaration,
        features: Mapping[str, tuple[Scopes, Table]],
        weights: Mapping[str, ArrayLike] | ArrayLike = 0.0,
    ) -> LogLinear:
        """Build a model whose features are each a sum of tables over some scopes.

        Args:
            variables: As in `FactorGraph.from_arrays`.
            features: For each name, `(scopes, tables)`. Each row of `scopes` holds the names or the
                positions of some variables. `tables` is one for all rows, or one for each.
                Features with the same scopes share their factors.
            weights: In the order of the features, or by name, or one for all. They may be traced.
        """
        domain, names = Domain.declare(variables), tuple(map(str, features))
        alike: dict[Any, dict[int, Factors]] = {}
        for column, (name, (scopes, tables)) in enumerate(features.items()):
            own = _checked(domain, scopes, tables, f"feature {name!r}")
            alike.setdefault((own.scopes.shape, own.scopes.tobytes()), {})[column] = own
        groups, terms, start = [], [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))], 0
        for members in alike.values():
            widest = max(members.values(), key=lambda own: own.tables.size)
            for column, own in members.items():
                values = np.broadcast_to(own.tables, widest.tables.shape).ravel()
                (cells,) = values.nonzero()
                terms.append((start + cells, np.full(len(cells), column), values[cells]))
            groups, start = [*groups, widest], start + widest.tables.size
        matrix = Features(names, *map(np.concatenate, zip(*terms, strict=True)))
        return LogLinear(assemble(domain, groups, "full")[0], _in_order(names, weights), matrix)

    @property
    def weights(self) -> dict[str, Float[Array, ""]]:
        return dict(zip(self.features.names, self._checked_parameters(), strict=True))

    def log_weights(self) -> Float[Array, " P"]:
        weights, own = self._checked_parameters(), self.features
        terms = take(weights, own.columns) * own.values.astype(weights.dtype)
        return jax.ops.segment_sum(terms, own.rows, len(self.structure.support))

    @property
    def _size(self) -> int:
        return len(self.features.names)

    def _held(self, fixed: list) -> np.ndarray:
        for name in (name for name in fixed if name not in self.features.names):
            raise QueryError(f"no feature is named {name!r}; there are {listing(self.weights)}")
        return np.isin(self.features.names, fixed)

    def __repr__(self) -> str:
        return self._summary(counted(self.structure.factor_count, "factor"))


def _checked(domain: Domain, scopes: Any, tables: Any, label: str) -> Factors:
    if (scopes := np.asarray(scopes)).dtype.kind in "UO":
        scopes = np.vectorize(domain.index, otypes=[int])(scopes)
    if is_traced(tables := as_table(tables, label)) or not np.isfinite(np.asarray(tables)).all():
        raise ModelError(f"{label} needs tables of known, finite numbers")
    return checked_factors(domain, scopes, tables, lambda row: f"row {row} of {label}")


def _in_order(names: tuple[str, ...], weights: Any) -> Float[Array, " features"]:
    if isinstance(weights, Mapping):
        if set(weights) != set(names):
            raise ModelError(f"the weights must be named {listing(names)}, not {listing(weights)}")
        weights = [weights[name] for name in names]
    if (weights := as_floats(weights)).shape not in ((), (len(names),)):
        raise ModelError(f"{counted(len(names), 'weight')} are needed, not {weights.shape}")
    return jnp.asarray(jnp.broadcast_to(weights, (len(names),)), float)
