"""Topic models, for counts of words in documents."""

from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from tractax.blocks import Admixture, Global, Local, sparse
from tractax.blocks.bags import Bags
from tractax.expfam import Dirichlet, Gamma
from tractax.inference import SVI
from tractax.models.recipe import Recipe


class _TopicModel(Recipe):
    count: int = eqx.field(static=True)
    concentration: Array
    word_concentration: Array
    _column: ClassVar[str] = "words"

    def __init__(
        self, topics: int, concentration: ArrayLike | None, word_concentration: ArrayLike | None
    ) -> None:
        super().__init__()
        self.count = self._whole(topics, "topics", 2)
        self.concentration, self.word_concentration = (
            self._positive(1 / topics if value is None else value, what)
            for value, what in [
                (concentration, "concentration"),
                (word_concentration, "word_concentration"),
            ]
        )

    @property
    def topics(self) -> Dirichlet:
        """Their posterior, `[topics, words]`; after EM or Gibbs, their probabilities."""
        return self["topics"]

    def _names(self) -> tuple[list[str], list[str]]:
        return [self._column], [self._column]

    def _method(self) -> SVI:
        return SVI()

    def _words(self, bags: Bags, proportions: Any) -> Sequence[Any]:
        topics = Global(
            "topics", Dirichlet(self.word_concentration * jnp.ones(bags.size)), plate=self.count
        )
        return topics, proportions, Admixture(self._column, proportions, topics)


class LDA(_TopicModel):
    """Latent Dirichlet allocation. Its blocks are `topics` and the local `proportions`.

    The data is counts `[documents, words]`, best as a SciPy sparse matrix.
    The default method is `SVI`.

    Args:
        concentration: Of the prior on a document's proportions. The default is `1 / topics`.
        word_concentration: Of the prior on a topic's words, with the same default.
    """

    def __init__(
        self,
        topics: int,
        *,
        concentration: ArrayLike | None = None,
        word_concentration: ArrayLike | None = None,
    ) -> None:
        super().__init__(topics, concentration, word_concentration)

    def _factors(self, key: PRNGKeyArray, x: Bags, rows: Array) -> Sequence[Any]:
        return self._words(
            x, Local("proportions", Dirichlet(self.concentration * jnp.ones(self.count)))
        )


class HDP(_TopicModel):
    """The hierarchical Dirichlet process topic model, which learns how much to use each topic.

    It is `LDA` whose concentrations are the block `popularity`, `Gamma(concentration / topics, 1)`.
    As `topics` grows, their shares tend to a Dirichlet process and their sum is the concentration
    of each document's process. Topics that the corpus does not need lose their popularity.

    Args:
        topics: The truncation. Raise it if every topic keeps some weight.
        concentration: Of the corpus's process.
    """

    def __init__(
        self,
        topics: int = 100,
        *,
        concentration: ArrayLike = 1.0,
        word_concentration: ArrayLike | None = 0.1,
    ) -> None:
        super().__init__(topics, concentration, word_concentration)

    @property
    def weights(self) -> Float[Array, " topics"]:
        """The mean proportions of a new document."""
        mean = self._estimate("popularity")
        return mean / mean.sum(axis=-1, keepdims=True)

    def _factors(self, key: PRNGKeyArray, x: Bags, rows: Array) -> Sequence[Any]:
        # Documents at first use every topic freely, so that topics are dropped only on evidence.
        prior = Gamma(self.concentration / self.count, jnp.ones(()))
        popularity = Global("popularity", prior, plate=self.count, start=Gamma(*jnp.ones(2)))
        proportions = Local("proportions", Dirichlet, concentration=sparse(popularity))
        return popularity, *self._words(x, proportions)
