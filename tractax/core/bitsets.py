"""Sets of variables as the bits of an integer."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool

Scope = int
"""A set of variables, with a bit for each."""


def variables_in(scope: Scope) -> Iterator[int]:
    while scope:
        yield (lowest := scope & -scope).bit_length() - 1
        scope ^= lowest


def scope_of(variables: Iterable[int]) -> Scope:
    return sum(1 << int(variable) for variable in variables)


def as_matrix(scopes: Sequence[Scope]) -> Bool[np.ndarray, "V V"]:
    """A row of flags for each variable's set."""
    width = -(-len(scopes) // 8)
    packed = np.frombuffer(b"".join(own.to_bytes(width, "little") for own in scopes), np.uint8)
    return np.unpackbits(packed.reshape(-1, width), 1, len(scopes), "little").view(bool)
