"""Parameters from data."""

from tractax.learning.batching import batches
from tractax.learning.em import EM

__all__ = ["EM", "batches"]
