"""The model and evidence formats of the UAI inference competitions."""

import itertools
import math
import re

import numpy as np

from tractax.core.errors import FormatError, ModelError
from tractax.core.files.source import Source, numbers
from tractax.core.variables import MAX_STATES, Domain
from tractax.core.zeros import log
from tractax.graphs.factor_graph import FactorGraph
from tractax.graphs.network import BayesNet

ROUNDING = 2e-6
"""A `BAYES` file is a network only if normalising its rows changes nothing but rounding."""

_COMMENT = re.compile(r"#[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


class _Words:
    """The words of a file, read from first to last."""

    def __init__(self, source: Source) -> None:
        text = _COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), source.text)
        self.source = Source(source.path, text)
        self.words = text.split()
        self.next = 0

    def error(self, index: int, problem: str) -> FormatError:
        found = next(itertools.islice(re.finditer(r"\S+", self.source.text), index, None), None)
        return self.source.error(found.start() if found else len(self.source.text), problem)

    def take(self, count: int, what: str) -> list[str]:
        if self.next + count > len(self.words):
            raise self.error(len(self.words), f"the file ends before {what}")
        self.next += count
        return self.words[self.next - count : self.next]

    def integer(self, what: str, least: int = 0, below: float = math.inf) -> int:
        (word,) = self.take(1, what)
        if not (word.isdecimal() and len(word) < 19 and least <= int(word) < below):
            bounds = "" if below == math.inf else f", from {least} to {below - 1}"
            raise self.error(self.next - 1, f"expected {what}{bounds}, but found {word!r}")
        return int(word)

    def weights(self, count: int, what: str) -> np.ndarray:
        found = self.integer(f"the size of {what}")
        if found != count:
            raise self.error(self.next - 1, f"{what} needs {count:,} entries, not {found:,}")
        values = numbers(self.take(count, f"the end of {what}"))
        for bad in np.flatnonzero(~((values >= 0) & (values < np.inf)))[:1]:
            index = self.next - count + int(bad)
            raise self.error(index, f"{self.words[index]!r} in {what} is not a weight")
        return values

    def end(self) -> None:
        if self.next < len(self.words):
            raise self.error(self.next, f"unexpected {self.words[self.next]!r} after the end")


def read(source: Source) -> BayesNet | FactorGraph:
    """A network if the file says `BAYES` and its tables are conditionals; else a factor graph."""
    words = _Words(source)
    (kind,) = words.take(1, "'BAYES' or 'MARKOV'")
    if kind.upper() not in ("BAYES", "MARKOV"):
        raise words.error(0, f"expected 'BAYES' or 'MARKOV', but found {kind!r}")
    count = words.integer("the number of variables")
    sizes = [words.integer("a number of states", 1, MAX_STATES + 1) for _ in range(count)]
    scopes = [
        [words.integer("a variable", 0, count) for _ in range(words.integer("an arity", 0, 33))]
        for _ in range(words.integer("the number of factors"))
    ]
    directed, tables = kind.upper() == "BAYES", []
    for number, scope in enumerate(scopes):
        start, shape = words.next, [sizes[variable] for variable in scope]
        tables.append(words.weights(math.prod(shape), f"table {number}").reshape(shape))
        # Evidence folded into a table makes rows sum to less than one, but never to more.
        if directed and scope and (most := tables[-1].sum(axis=-1).max()) > 1.01:
            raise words.error(
                start,
                f"a row of table {number} sums to {most:.6g}; in a BAYES file the child is last "
                "in the scope and varies fastest. For plain weights, write MARKOV",
            )
    words.end()
    conditional = (
        directed
        and sorted(scope[-1:] for scope in scopes) == [[variable] for variable in range(count)]
        and all((abs(table.sum(axis=-1) - 1) <= ROUNDING).all() for table in tables)
    )
    try:
        if conditional:
            return BayesNet.from_arrays(
                sizes, [([s], t) for s, t in zip(scopes, tables, strict=True)]
            )
        return FactorGraph.from_tables(sizes, zip(scopes, map(log, tables), strict=True))
    except ModelError as error:
        raise FormatError(f"{source.path}: {error}") from None


def read_evidence(source: Source, domain: Domain) -> np.ndarray:
    """States `[V]`, or `[samples, V]` from a file that lists several samples.

    A file holds one count and its pairs, or a number of samples and then that for each.
    """
    words, layouts, errors = _Words(source), [], []
    for counts_samples in (False, True):
        words.next = 0
        try:
            samples = words.integer("the number of samples") if counts_samples else 1
            rows = [_sample(words, domain) for _ in range(samples)]
            words.end()
        except FormatError as error:
            errors.append(error)
            continue
        if rows:
            layouts.append(rows[0] if samples == 1 else np.stack(rows))
    if not layouts:
        raise errors[len(words.words) % 2 == 0 < len(words.words)]  # one sample's likelier layout
    if len(layouts) == 1:
        return layouts[0]
    # Both readings parse, so the line breaks decide: a sample on each line, or all on one.
    lines = [line.split() for line in words.source.text.splitlines() if line.strip()]
    if len(lines) == len(layouts[1]) + 1 and all(len(line) % 2 for line in lines):
        return layouts[1]
    if len(lines) == 1 or not any(len(line) % 2 for line in lines[1:]):
        return layouts[0]
    raise words.error(0, "this may be one sample or several; put each sample on a line of its own")


def _sample(words: _Words, domain: Domain) -> np.ndarray:
    states = np.full(len(domain), -1, np.int32)
    for _ in range(words.integer("the number of observed variables")):
        variable = words.integer("a variable", 0, len(domain))
        state = words.integer(f"a state of variable {variable}", 0, domain.cardinalities[variable])
        if states[variable] not in (-1, state):
            raise words.error(words.next - 1, f"variable {variable} is given two states")
        states[variable] = state
    return states


def read_likelihoods(source: Source, domain: Domain) -> dict[str, np.ndarray]:
    """Merlin's virtual evidence: a count, then a variable, a size and likelihoods for each."""
    words, likelihoods = _Words(source), {}
    for _ in range(words.integer("the number of variables")):
        variable = words.integer("a variable", 0, len(domain))
        name, size = domain.name(variable), int(domain.cardinalities[variable])
        likelihoods[name] = likelihoods.get(name, 1) * words.weights(size, f"likelihood {variable}")
    words.end()
    return likelihoods
