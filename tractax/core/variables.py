"""Named variables: categorical ones, which have states, and numeric ones, which have none."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tractax.core.arrays import Indices, ranges, run_of, starts_of
from tractax.core.errors import ModelError, QueryError, UnknownVariable, listing, near_miss
from tractax.core.frozen import Frozen

MAX_STATES = 2**24

Name = str | int
"""A variable's name. An integer stands for its digits, as numbered variables are named."""
Names = Name | Iterable[Name]
Declaration = Mapping[str, int | Sequence[object]] | Sequence[int] | Int[np.ndarray, " V"]
"""Each variable's name with its states or their count; or counts alone, for numbered variables."""


class Variable(NamedTuple):
    """A variable's name, and the names of its states in index order; none, if it is a number."""

    name: str
    states: tuple[str, ...]


class Domain(Frozen):
    """The variables of a model, in order. Numbered variables and states store no names."""

    cardinalities: Int[np.ndarray, " V"]
    given_names: tuple[str, ...] | None = None
    given_states: tuple[tuple[str, ...] | None, ...] | None = None

    @staticmethod
    def declare(declaration: Declaration, numeric: Collection[str] = ()) -> Domain:
        """The variables that are `numeric` are declared with no states."""
        if not isinstance(declaration, Mapping):
            counts = np.array(declaration)
            if counts.ndim != 1 or (counts.size and counts.dtype.kind not in "iu"):
                raise ModelError("variables must map names to states, or list counts of states")
            return Domain(counts.astype(np.int64))._checked()
        names = _distinct(declaration, "the variable name")
        states = tuple(map(_state_names, names, declaration.values(), strict=True))
        counts = [
            given if named is None else len(named)
            for given, named in zip(declaration.values(), states, strict=True)
        ]
        return Domain(np.array(counts, np.int64), names, states)._checked(numeric)

    def _checked(self, numeric: Collection[str] = ()) -> Domain:
        if not len(self):
            raise ModelError("a model needs at least one variable")
        for index in np.flatnonzero((self.cardinalities < 1) | (self.cardinalities > MAX_STATES)):
            if self.name(index) not in numeric:
                raise ModelError(
                    f"variable {self.name(index)!r} has {self.cardinalities[index]:,} states; "
                    f"it needs between 1 and {MAX_STATES:,}"
                )
        return self

    def __len__(self) -> int:
        return len(self.cardinalities)

    def name(self, index: int | np.integer) -> str:
        return self.given_names[index] if self.given_names else str(index)

    def variable(self, index: int | np.integer) -> Variable:
        states = self.given_states[index] if self.given_states else None
        numbered = map(str, range(self.cardinalities[index]))
        return Variable(self.name(index), states or tuple(numbered))

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(map(self.variable, range(len(self))))

    @cached_property
    def numeric(self) -> Bool[np.ndarray, " V"]:
        return self.cardinalities == 0

    @cached_property
    def has_numbers(self) -> bool:
        return bool(self.numeric.any())

    @cached_property
    def index_of(self) -> dict[str, int]:
        return {self.name(index): index for index in range(len(self))}

    @cached_property
    def index_of_folded(self) -> dict[str, int]:
        """`index_of` in lower case, for the names that this leaves distinct."""
        folded = [name.casefold() for name in self.index_of]
        clashes = set(_repeated(folded))
        return {name: index for index, name in enumerate(folded) if name not in clashes}

    @cached_property
    def starts(self) -> Int[np.ndarray, " V+1"]:
        """Where each variable begins in a vector with an entry for each state of each variable."""
        return starts_of(self.cardinalities)

    @property
    def state_count(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def owners(self) -> Indices:
        """The variable of each entry of that vector."""
        return run_of(self.cardinalities)

    @cached_property
    def steps(self) -> Indices:
        """The state of each entry of that vector."""
        return np.arange(self.state_count) - self.starts[self.owners]

    def entries(self, indices: Sequence[int] | Indices) -> Indices:
        """The entries of that vector that belong to these variables."""
        indices = np.asarray(indices, np.int64)
        return ranges(self.starts[indices], self.cardinalities[indices])

    def subset(self, indices: Sequence[int]) -> Domain:
        if list(indices) == list(range(len(self))):
            return self
        states = self.given_states and tuple(self.given_states[index] for index in indices)
        return Domain(self.cardinalities[list(indices)], tuple(map(self.name, indices)), states)

    def joined(self, other: Domain) -> Domain:
        """These variables, and then those that only `other` has. Shared ones must agree."""
        if self == other:
            return self
        states = dict(self.variables)
        for name, theirs in other.variables:
            if (ours := states.setdefault(name, theirs)) != theirs:
                shown = [f"the states {listing(x)}" if x else "numbers" for x in (ours, theirs)]
                raise ModelError(f"{name!r} takes {shown[0]} in one model, {shown[1]} in another")
        if len(states) == len(self):
            return self
        return Domain.declare(states, {name for name in states if not states[name]})

    def index(self, name: Name) -> int:
        if (index := self.index_of.get(str(name))) is not None:
            return index
        meant = near_miss(str(name), list(self.index_of))
        hint = f"did you mean {meant!r}?" if meant else f"there are {listing(self.index_of)}"
        raise UnknownVariable(f"no variable is named {name!r}; {hint}")

    def indices(self, names: Names) -> tuple[int, ...]:
        """The positions of one name or several. A set has no order, so it gets the model's."""
        listed = [names] if isinstance(names, str | int | np.integer) else names
        indices = [self.index(name) for name in listed]  # pyright: ignore[reportArgumentType]
        for index in _repeated(indices):
            raise QueryError(f"variable {self.name(index)!r} is named twice")
        return tuple(sorted(indices) if isinstance(names, set | frozenset) else indices)


def name_sets(sets: Any, what: str) -> tuple[tuple[str, ...], ...]:
    """In a form that can be hashed."""
    found: list = list(sets) if isinstance(sets, Iterable) and not isinstance(sets, str) else [sets]
    if any(isinstance(own, str) or not isinstance(own, Iterable) for own in found):
        raise QueryError(f"{what} must be a list of lists of names, not {listing(found, 3)}")
    return tuple(tuple(map(str, own)) for own in found)


def _state_names(name: str, states: object) -> tuple[str, ...] | None:
    if isinstance(states, int | np.integer):
        return None
    if isinstance(states, str | set | frozenset) or not isinstance(states, Iterable):
        raise ModelError(f"variable {name!r} needs a list of states or a count, not {states!r}")
    return _distinct(states, f"in variable {name!r}, the state")


def _distinct(labels: Iterable[object], what: str) -> tuple[str, ...]:
    names = tuple(map(str, labels))
    for name in _repeated(names):
        raise ModelError(f"{what} {name!r} is used twice")
    return names


def _repeated(items: Sequence[Name]) -> list:
    return [item for item, count in Counter(items).items() if count > 1]
