"""The model and evidence formats of the UAI inference competitions."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tractax.core.errors import FormatError
from tractax.core.files.source import MAX_AXES, Source
from tractax.core.variables import MAX_STATES, Declaration, Domain
from tractax.core.zeros import log
from tractax.graphs.dag import Cycle
from tractax.graphs.factor_graph import FactorGraph
from tractax.graphs.network import BayesNet
from tractax.io.tables import as_text, log_tables
from tractax.io.tokens import Words

ROUNDING = 2e-6
"""A `BAYES` file is a network only if normalising its rows changes nothing but rounding."""

_NAMES = "# tractax names: "
"""The format has no names. Ours go in a comment after the last number, where other readers stop."""


def read(path: Path) -> BayesNet | FactorGraph:
    """A network if the file says `BAYES` and its tables are conditionals; else a factor graph."""
    words = Words(source := Source.read_leniently(path))
    (kind,) = words.take(1, "'BAYES' or 'MARKOV'")
    if kind.upper() not in ("BAYES", "MARKOV"):
        raise words.error(0, f"expected 'BAYES' or 'MARKOV', but found {kind!r}")
    count = words.integer("the number of variables", 1)
    sizes = [words.integer("a number of states", 1, MAX_STATES + 1) for _ in range(count)]
    scopes, places = [], []
    for number in range(words.integer("the number of factors")):
        places.append(words.next)
        arity = words.integer("an arity", 0, MAX_AXES + 1)
        scopes.append([words.integer("a variable", 0, count) for _ in range(arity)])
        if len(set(scopes[-1])) < arity:
            raise words.error(places[-1], f"factor {number} names a variable twice")
    directed, tables = kind.upper() == "BAYES", []
    for number, scope in enumerate(scopes):
        start, shape = words.next, [sizes[variable] for variable in scope]
        tables.append(_table(words, math.prod(shape), f"table {number}").reshape(shape))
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
    variables = _named(source, sizes)
    try:
        if conditional:
            return BayesNet.from_arrays(
                variables, [([s], t) for s, t in zip(scopes, tables, strict=True)]
            )
    except Cycle as cycle:
        factor = [scope[-1] for scope in scopes].index(cycle.member)
        raise words.error(places[factor], str(cycle)) from None
    groups = [([s], log(t)) for s, t in zip(scopes, tables, strict=True)]
    return FactorGraph.from_arrays(variables, groups)


def _table(words: Words, count: int, what: str) -> np.ndarray:
    if (found := words.integer(f"the size of {what}")) != count:
        raise words.error(words.next - 1, f"{what} needs {count:,} entries, not {found:,}")
    return words.weights(count, what)


def _named(source: Source, sizes: list[int]) -> Declaration:
    if not (found := re.search(rf"^{_NAMES}(.*)", source.text, re.MULTILINE)):
        return sizes
    try:
        variables = dict(json.loads(found[1]))
        if Domain.declare(variables).cardinalities.tolist() == sizes:
            return variables
    except TypeError, ValueError, OverflowError, RecursionError:
        pass
    raise source.error(found.start(), "these names do not fit the variables; delete the line")


def write(model: BayesNet | FactorGraph) -> Iterator[str]:
    structure, domain = model.structure, model.domain
    yield "BAYES" if model.normalised else "MARKOV"
    yield f"{len(domain)}\n{' '.join(map(str, domain.cardinalities))}\n{structure.factor_count}"
    for scope in map(structure.scope, range(structure.factor_count)):
        yield " ".join(map(str, [len(scope), *scope]))
    for table in as_text(model, log_tables(model)):
        yield f"\n{len(table)}\n{' '.join(table)}"
    if domain.given_names and domain.variables != Domain(domain.cardinalities).variables:
        yield f"\n{_NAMES}{json.dumps(dict(domain.variables))}"


def read_evidence(source: Source, domain: Domain) -> np.ndarray:
    """States `[V]`, or `[samples, V]` from a file that lists several samples.

    A file holds one count and its pairs, or a number of samples and then that for each.
    """
    words, layouts, errors = Words(source), [], []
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


def _sample(words: Words, domain: Domain) -> np.ndarray:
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
    words, likelihoods = Words(source), {}
    for _ in range(words.integer("the number of variables")):
        variable = words.integer("a variable", 0, len(domain))
        name, size = domain.name(variable), int(domain.cardinalities[variable])
        likelihoods[name] = likelihoods.get(name, 1) * _table(words, size, f"likelihood {variable}")
    words.end()
    return likelihoods
