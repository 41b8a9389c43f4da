"""Logical formulas and counts over categorical variables, and what is left of one as they are set.

Every connective is a count of true parts with the totals that it allows: `and` allows only all of
them, `or` any but none, and `not` none.
"""

import dataclasses
import hashlib
import operator
from collections.abc import Callable, Iterable
from functools import partialmethod, reduce
from typing import Any

import numpy as np

from tractax.core.bitsets import Scope
from tractax.core.errors import QueryError, TooLarge, counted
from tractax.core.evidence import UNOBSERVED
from tractax.core.labels import state_index
from tractax.core.variables import Domain, Name

MAX_DEPTH = 100


class Formula:
    """True or false in each joint state. Formulas combine with `&`, `|`, `^` and `~`."""

    depth = 0

    def __and__(self, other: Formula) -> Formula:
        return _chained("and", self, other)

    def __or__(self, other: Formula) -> Formula:
        return _chained("or", self, other)

    def __xor__(self, other: Formula) -> Formula:
        return _chained("xor", self, other)

    def __invert__(self) -> Formula:
        return Count(self)._compared(operator.eq, 0)

    def implies(self, other: Formula) -> Formula:
        return ~self | other

    def __bool__(self) -> bool:
        raise QueryError(
            "a formula has no truth value of its own: write &, | and ~ for and, or and not, "
            "and put each comparison in parentheses"
        )


@dataclasses.dataclass(frozen=True, init=False)
class Is(Formula):
    """The variable is in one of these states, which are matched as in evidence."""

    variable: str
    states: tuple[tuple[type, Any], ...]  # with their types, since True == 1 but may name another

    def __init__(self, variable: Name, *states: Any) -> None:
        if len(states) == 1 and isinstance(states[0], list | tuple | set | frozenset | range):
            states = tuple(states[0])
        if not states:
            raise QueryError(f"Is({variable!r}) needs the state or states that make it true")
        object.__setattr__(self, "variable", str(variable))
        object.__setattr__(self, "states", tuple((type(state), state) for state in states))

    def __repr__(self) -> str:
        return f"Is({', '.join(map(repr, [self.variable, *(s for _, s in self.states)]))})"


Terms = tuple[tuple[int, Formula], ...]


@dataclasses.dataclass(frozen=True)
class _Test(Formula):
    """Whether a count takes an allowed value. Bit `n` of `allowed` is for its `n`th least."""

    terms: Terms = dataclasses.field(compare=False)
    allowed: int
    connective: str | None = None
    depth: int = dataclasses.field(init=False)
    digest: bytes = dataclasses.field(init=False)  # to compare the terms would revisit shared ones

    def __post_init__(self) -> None:
        depth = 1 + max((part.depth for _, part in self.terms), default=0)
        if depth > MAX_DEPTH:
            raise TooLarge(f"a formula may be nested {MAX_DEPTH} deep")
        object.__setattr__(self, "depth", depth)
        parts = [
            (sign, getattr(part, "digest", part), hex(getattr(part, "allowed", 0)))
            for sign, part in self.terms
        ]
        object.__setattr__(self, "digest", hashlib.sha256(repr(parts).encode()).digest())

    def __repr__(self) -> str:
        return f"Formula({self.connective or 'a count'} of {counted(len(self.terms), 'part')})"


def _chained(connective: str, first: Formula, second: Formula) -> Formula:
    if not isinstance(second, Formula):
        raise QueryError(
            f"a formula is combined with another, not with {second!r}; "
            "put each comparison in parentheses"
        )
    terms = tuple(
        term
        for part in (first, second)
        for term in (
            part.terms if isinstance(part, _Test) and part.connective == connective else [(1, part)]
        )
    )
    every = (2 << len(terms)) - 1
    allowed = {
        "and": 1 << len(terms),
        "or": every - 1,
        "xor": every & (4 ** len(terms) - 1) // 3 << 1,
    }
    return _Test(terms, allowed[connective], connective)


class Count:
    """How many of these formulas are true. Counts add and subtract, and compare to a formula."""

    def __init__(self, *formulas: Formula | Iterable[Formula]) -> None:
        parts: list[Any] = [
            x
            for own in formulas
            for x in (own if isinstance(own, Iterable) and not isinstance(own, str) else [own])
        ]
        for odd in (part for part in parts if not isinstance(part, Formula)):
            raise QueryError(f"a Count takes formulas, such as Is(name, state), not {odd!r}")
        self.terms: Terms = tuple((1, part) for part in parts)

    @property
    def values(self) -> np.ndarray:
        """The whole numbers from the least that its terms could add up to, to the most."""
        low, high = _range(self.terms)
        return np.arange(low, high + 1)

    def _with(self, sign: int, other: Any) -> Count:
        if not isinstance(other, Count):
            raise QueryError(
                f"a Count adds to another; move {other!r} to the comparison's other side"
            )
        joined = Count()
        joined.terms = self.terms + tuple((sign * own, part) for own, part in other.terms)
        return joined

    def __add__(self, other: Count) -> Count:
        return self._with(1, other)

    def __sub__(self, other: Count) -> Count:
        return self._with(-1, other)

    def __radd__(self, other: Any) -> Count:
        return self if isinstance(other, int) and not other else self._with(1, other)  # for `sum`

    def __rsub__(self, other: Any) -> Count:
        return Count() - self + other

    def _compared(self, relation: Callable[[Any, Any], Any], other: Count | float) -> Formula:
        count, bound = (self - other, 0) if isinstance(other, Count) else (self, other)
        if not isinstance(bound, int | float | np.number):
            raise QueryError(f"a Count is compared with a number or a Count, not {other!r}")
        return _Test(
            count.terms, sum(1 << int(n) for n in np.flatnonzero(relation(count.values, bound)))
        )

    __eq__ = partialmethod(_compared, operator.eq)  # pyright: ignore[reportAssignmentType]
    __ne__ = partialmethod(_compared, operator.ne)  # pyright: ignore[reportAssignmentType]
    __lt__, __le__ = partialmethod(_compared, operator.lt), partialmethod(_compared, operator.le)
    __gt__, __ge__ = partialmethod(_compared, operator.gt), partialmethod(_compared, operator.ge)


def _range(terms: Iterable[tuple[int, Any]]) -> tuple[int, int]:
    signs = [sign for sign, _ in terms]
    return -signs.count(-1), signs.count(1)


_FALSE, _TRUE = -1, -2

Setting = tuple[Scope, int]
"""Some variables, and their states as a bit for each entry of the domain."""
Remainder = tuple[int, int]
"""What is left of a count: the number of a list of open terms, and the total of the others."""


class Remainders:
    """Numbers for formulas and lists of terms, so that equal remainders are seen to be equal."""

    def __init__(self, domain: Domain, terms: Terms) -> None:
        self.domain = domain
        self._numbers: dict[tuple, int] = {}
        self._items: list[tuple] = []
        self._scopes: list[Scope] = []
        self._ranges: dict[int, tuple[int, int]] = {}
        self._given: dict[tuple[int, Setting], Remainder] = {}
        self._read: dict[int, int] = {}
        self.settled = self._terms([])[0]
        self.whole = self._terms([(sign, self._formula(part)) for sign, part in terms])
        self.scope = self._scopes[self.whole[0]]

    def given(self, remainder: Remainder, setting: Setting) -> Remainder:
        terms, total = remainder
        if (key := (terms, setting)) not in self._given:
            self._given[key] = self._terms(
                [(sign, self._set(part, setting)) for sign, part in self._items[terms][1]]
            )
        return self._given[key][0], total + self._given[key][1]

    def _number(self, item: tuple, scope: Scope) -> int:
        if (number := self._numbers.setdefault(item, len(self._items))) == len(self._items):
            self._items.append(item)
            self._scopes.append(scope)
        return number

    def _terms(self, terms: list[tuple[int, int]]) -> Remainder:
        open_terms = tuple(sorted(term for term in terms if term[1] >= 0))
        scope = reduce(operator.or_, (self._scopes[part] for _, part in open_terms), 0)
        number = self._number(("terms", open_terms), scope)
        self._ranges[number] = _range(open_terms)
        return number, sum(sign for sign, part in terms if part == _TRUE)

    def _test(self, remainder: Remainder, allowed: int, least: int) -> int:
        (terms, total), (low, high) = remainder, self._ranges[remainder[0]]
        every = (2 << high - low) - 1
        allowed = allowed >> total + low - least & every
        if allowed in (0, every):
            return _TRUE if allowed else _FALSE
        return self._number(("test", terms, allowed), self._scopes[terms])

    def _formula(self, formula: Any) -> int:
        if id(formula) in self._read:
            return self._read[id(formula)]
        if isinstance(formula, _Test):
            terms = self._terms([(sign, self._formula(part)) for sign, part in formula.terms])
            return self._read.setdefault(
                id(formula), self._test(terms, formula.allowed, _range(formula.terms)[0])
            )
        index = self.domain.index(formula.variable)
        if self.domain.numeric[index]:
            raise QueryError(
                f"a formula cannot speak of {formula.variable!r}, which is numeric; "
                "give it a tx.Interval as evidence"
            )
        states = {state_index(self.domain.variable(index), state) for _, state in formula.states}
        if UNOBSERVED in states:
            raise QueryError(f"{formula} has a gap for a state")
        return self._number(
            ("is", sum(1 << int(self.domain.starts[index]) + s for s in states)), 1 << index
        )

    def _set(self, formula: int, setting: Setting) -> int:
        if not self._scopes[formula] & setting[0]:
            return formula
        match self._items[formula]:
            case ("test", terms, allowed):
                return self._test(self.given((terms, 0), setting), allowed, self._ranges[terms][0])
            case item:
                return _TRUE if item[1] & setting[1] else _FALSE
