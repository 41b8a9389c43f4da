"""Networks whose nodes each belong in part to several communities."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
lazy from scipy.sparse.linalg import svds

from tractax.blocks import Global, Input, Local, Observed, outer
from tractax.blocks.data import Batch, Columns, labels_of, read_columns
from tractax.core.arrays import is_traced
from tractax.core.errors import EvidenceError, TooLarge
from tractax.core.frames import columns_of_frame, is_frame
from tractax.expfam import Bernoulli, Beta, Categorical, Dirichlet
from tractax.inference.variational.seeding import clusters
from tractax.models.recipe import Recipe

MAX_NODES = 10_000
"""Of a matrix, which has a row of data for each pair of nodes."""
_PAIRS = ["sender", "receiver", "link"]


class MMSB(Recipe):
    """The mixed-membership stochastic block model (Airoldi, Blei, Fienberg and Xing 2008).

    For each pair, both nodes draw a community from their `memberships`, and are linked with the
    probability that `links` gives those two. A pass costs `communities²` for each pair.

    The data is a square matrix of ones, zeros and NaN, whose diagonal is ignored; or a dict or a
    table of pairs, with the columns `sender`, `receiver` and `link`.

    Args:
        concentration: Of the prior on a node's memberships. The default is `1 / communities`.
        directed: By default, whether the matrix is asymmetric; and true for a table of pairs.
    """

    count: int = eqx.field(static=True)
    directed: bool | None = eqx.field(static=True)
    concentration: Array
    embedding: Float[Array, "nodes D"] | None
    _column: ClassVar[str] = "link"

    def __init__(
        self,
        communities: int,
        *,
        concentration: ArrayLike | None = None,
        directed: bool | None = None,
    ) -> None:
        super().__init__()
        self.count, self.directed, self.embedding = (
            self._whole(communities, "communities", 2),
            directed,
            None,
        )
        self.concentration = self._positive(
            1 / communities if concentration is None else concentration, "concentration"
        )

    @property
    def memberships(self) -> Dirichlet:
        """Their posterior, `[nodes, communities]`; after EM or Gibbs, their values."""
        return self["memberships"]

    @property
    def affinities(self) -> Float[Array, "K K"]:
        """The mean probability of a link from each community to each."""
        return self._estimate("links")[self._cells()]

    def link_probabilities(self) -> Float[Array, "nodes nodes"]:
        """The posterior predictive probability of each link."""
        own = self._estimate("memberships")
        return jnp.einsum("ik,kl,jl->ij", own, self.affinities, own, precision="highest")

    def _cells(self) -> np.ndarray:
        """For each two communities, their member of the plate `links`."""
        cells = np.arange(self.count**2).reshape(self.count, -1)
        return (
            cells
            if self.directed
            else np.unique(np.minimum(cells, cells.T), return_inverse=True)[1].reshape(cells.shape)
        )

    def _factors(self, key: PRNGKeyArray, x: Array, rows: Array) -> Sequence[Any]:
        embedding, cells = jnp.asarray(self.embedding), self._cells()
        nodes, prior = len(embedding), self.concentration * jnp.ones(self.count)
        labels = clusters(key, embedding, jnp.ones(nodes), self.count)
        near = Dirichlet(
            prior + 2 * rows / nodes * (0.9 * jax.nn.one_hot(labels, self.count) + 0.1 / self.count)
        )

        memberships = Global("memberships", Dirichlet(prior), plate=nodes, start=near)
        links = Global("links", Beta(*jnp.ones(2)), plate=cells.max() + 1)
        roles = Local(
            "roles", Categorical, probs=outer(*(memberships[Input(end)] for end in _PAIRS[:2]))
        )
        return (
            memberships,
            links,
            roles,
            Observed("link", Bernoulli, probs=links[cells.ravel()][roles]),
        )

    def _names(self) -> tuple[list[str], list[str]]:
        return _PAIRS, []

    def _columns(self, data: Any) -> Columns:
        if _is_pairs(data):
            return read_columns(data, _PAIRS, (), None)
        matrix = _square(data)
        off = ~np.eye(matrix.shape[0], dtype=bool)
        ends = [end.astype(np.int32) for end in np.nonzero(off if self.directed else np.triu(off))]
        if not self.directed and not _is_symmetric(matrix):
            raise EvidenceError("the model is not directed, but the matrix is not symmetric")
        return read_columns(
            dict(zip(_PAIRS, [*ends, matrix[*ends]], strict=True)), _PAIRS, (), None
        )

    def _meeting(self, data: Any) -> Self:
        """With the nodes placed by the leading singular vectors of their links, to start from."""
        if self.embedding is not None:
            return self
        if is_traced(data := data.columns if isinstance(data, Batch) else data):
            raise EvidenceError("MMSB reads its first data on the host, so that cannot be traced")
        met = (
            self._with(directed=_is_pairs(data) or not _is_symmetric(_square(data)))
            if self.directed is None
            else self
        )
        pairs = met._columns(data)
        sender, receiver, link = (np.asarray(pairs[name]) for name in _PAIRS)
        ends = np.stack([sender, receiver])
        if not ((ends >= 0) & (ends % 1 == 0)).all():
            raise EvidenceError("each sender and receiver must be the number of a node, from 0")
        nodes, ends = int(ends.max()) + 1, ends[:, link > 0].astype(int)
        if nodes <= self.count or not ends.size:
            raise EvidenceError(
                f"{self.count} communities need more than {nodes} nodes, and a link"
            )
        links = scipy.sparse.coo_array(
            (np.ones(ends.shape[1]), tuple(ends)), (nodes, nodes)
        ).tocsr()
        left, values, right = svds(
            links if met.directed else links + links.T, self.count, v0=np.cos(np.arange(nodes))
        )
        places = np.hstack([left * values, right.T * values])  # pyright: ignore
        lengths = np.linalg.norm(places, axis=1, keepdims=True)
        return met._with(embedding=jnp.asarray(places / np.where(lengths > 0, lengths, 1), float))


def _is_pairs(data: Any) -> bool:
    return isinstance(data, Mapping) or (is_frame(data) and "link" in columns_of_frame(data))


def _square(data: Any) -> Any:
    matrix = read_columns(data, ["link"], (), labels_of(data))["link"]
    if matrix.shape != matrix.shape[:1] * 2:
        raise EvidenceError(
            f"MMSB takes a square matrix or a table of pairs, not the shape {list(matrix.shape)}"
        )
    if matrix.shape[0] > MAX_NODES:
        raise TooLarge(
            f"a matrix may have {MAX_NODES:,} nodes, not {matrix.shape[0]:,}; "
            "pass a table of some pairs, with weights"
        )
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def _is_symmetric(matrix: Any) -> bool:
    return is_traced(matrix) or np.array_equal(matrix, matrix.T, equal_nan=True)
