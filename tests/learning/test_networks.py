"""A network's tables, scores and graph from rows, against counting and enumeration."""

import functools
import itertools

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import tractax as tx
from tractax import learning
from tractax.graphs import cpdag, equivalent, structural_hamming_distance
from tractax.learning import EM

KEY = jax.random.key(0)
SIZES = {"a": 2, "b": 3, "c": 2, "d": 3}
STATES = np.array(list(np.ndindex(*SIZES.values())))


def network(parents, seed=0):
    rng, tables = np.random.default_rng(seed), {}
    for name, size in SIZES.items():
        own = tuple(parents.get(name, ""))
        tables[name] = own, 0.8 * rng.dirichlet([0.4] * size, [SIZES[p] for p in own]) + 0.2 / size
    return tx.BayesNet.from_tables(SIZES, tables)


def scope(net, name):
    return [list(SIZES).index(own) for own in (*net.parents(name), name)]


def probabilities(net):
    return np.prod([np.float64(net.table(n))[*STATES[:, scope(net, n)].T] for n in SIZES], axis=0)


def counts(net, name, rows, weights=1):
    found = np.zeros(net.table(name).shape)
    np.add.at(found, tuple(rows[:, scope(net, name)].T), weights)
    return found


def normalised(table):
    return table / table.sum(axis=-1, keepdims=True)


GRAPH = {"c": "ab", "d": "c"}
TRUTH, START = network(GRAPH, 2), network(GRAPH, 1)


def drawn(count):
    """Whole rows, and the same with at least one gap in each."""
    rows = np.random.default_rng(0).choice(STATES, count, p=normalised(probabilities(TRUTH)))
    gaps = np.where(np.random.default_rng(1).random(rows.shape) < 0.3, -1, rows)
    gaps[np.arange(count), np.arange(count) % 4] = -1
    return rows, gaps


ROWS, GAPS = drawn(4000)


@pytest.mark.parametrize(
    ("prior", "each"),
    [(None, lambda n: 0), ("k2", lambda n: 1), (learning.BDeu(6), lambda n: 6 / n)],
)
def test_tables_from_whole_rows_are_counts_plus_pseudocounts(prior, each):
    weights = np.random.default_rng(0).random(len(ROWS))
    fitted = tx.fit(START, ROWS, method=EM(prior=prior), weights=weights).model
    for name in SIZES:
        total = (own := counts(START, name, ROWS, weights)) + each(own.size)
        assert_allclose(fitted.table(name), normalised(total), rtol=1e-5)
        if prior:
            posterior = learning.table_posterior(START, ROWS, prior, weights=weights)
            assert_allclose(posterior[name].concentration, total, rtol=1e-5)
            assert_allclose(posterior.mean.table(name), normalised(total), rtol=1e-5)


def test_what_the_rows_never_show():
    fitted = tx.fit(START, ROWS[ROWS[:, 1] != 1]).model
    assert fitted.table("b")[1] == 0 and np.isfinite(fitted.parameters).all()
    assert_allclose(fitted.table("c")[:, 1], START.table("c")[:, 1], rtol=1e-6)
    with pytest.raises(tx.ImpossibleEvidence, match=f"row {np.argmax(ROWS[:, 1] == 1)} .*b=1"):
        tx.fit(fitted, ROWS)


def test_tied_and_fixed_tables():
    apart = network({"b": "a", "d": "c"})
    fitted = tx.fit(apart.tied(["b", "d"]), ROWS, fixed="a").model
    pooled = normalised(counts(apart, "b", ROWS) + counts(apart, "d", ROWS))
    assert_allclose([fitted.table("b"), fitted.table("d")], [pooled, pooled], rtol=1e-5)
    assert_allclose(fitted.table("a"), apart.table("a"), rtol=1e-6)


def test_a_step_of_em_is_the_textbook_one_and_the_objective_never_falls():
    agrees = ((GAPS[:, None] == STATES[None]) | (GAPS[:, None] < 0)).all(axis=2)
    expected = normalised(agrees * probabilities(START)).sum(axis=0)
    fit = tx.fit(START, GAPS, method=EM(prior="k2"), passes=1)
    for name in SIZES:
        table = normalised(counts(START, name, STATES, expected) + 1)
        assert_allclose(fit.model.table(name), table, rtol=1e-4)
    held = tx.fit(START, GAPS, method=EM(prior="k2"), passes=1, fixed="c").model
    assert_allclose(held.table("c"), START.table("c"), rtol=1e-6)
    assert_allclose(held.table("d"), fit.model.table("d"), rtol=1e-6)
    fit = tx.fit(START, GAPS, method=EM(prior="k2"))
    assert fit.converged and (np.diff(fit.history) > 1e-6 * fit.history[-1]).all()
    assert stats.entropy(probabilities(TRUTH), probabilities(fit.model)) < 0.01


def test_svi_on_a_stream():
    method = tx.inference.SVI(len(GAPS))
    fit = tx.fit(START, list(GAPS.reshape(8, 500, 4)), method=method, passes=60, tolerance=0)
    assert stats.entropy(probabilities(TRUTH), probabilities(fit.model)) < 0.01


def test_a_whole_step_of_svi_on_whole_rows_reaches_the_marginal_likelihood():
    method = tx.inference.SVI(len(ROWS), 1.0)
    state, _ = method.step(method.init(KEY, START, ROWS), ROWS)
    assert_allclose(
        method.step(state, ROWS)[1].objective, learning.score(START, ROWS, "bdeu"), 1e-5
    )


def test_em_breaks_the_symmetry_of_a_hidden_variable():
    even = np.full((2, 2), 0.5)
    tables = {"z": ((), even[0]), **dict.fromkeys("xy", ("z", even))}
    net = tx.BayesNet.from_tables(dict.fromkeys("zxy", 2), tables)
    rows = {"x": [0, 1] * 50, "y": [0, 1] * 50}
    assert tx.fit(net, rows).history[-1] == pytest.approx(100 * np.log(0.5), 1e-3)
    nearly = net.with_table("x", [[0.5005, 0.4995], [0.5, 0.5]])
    assert tx.fit(nearly, rows, passes=5).history[-1] < -138
    assert tx.fit(nearly, rows, method=EM(restarts=3), passes=5).history[-1] > -120


def test_em_parts_the_states_that_no_row_shows():
    even = np.full((3, 3), 1 / 3)
    net = tx.BayesNet.from_arrays([3] * 3, [([[0]], even[0]), ([[0, 1]], even), ([[0, 2]], even)])
    rows = np.array([[0, 0, 0], [-1, 1, 1], [-1, 2, 2]] * 30)
    assert tx.fit(net, rows).history[-1] == pytest.approx(-90 * np.log(3), 1e-3)


def test_a_score_with_gaps_is_of_the_graph_alone():
    expected = tx.log_prob(tx.fit(START, GAPS).model, GAPS).sum() - 13 * np.log(len(GAPS)) / 2
    assert learning.score(START, GAPS) == pytest.approx(float(expected), abs=0.1)


def test_scores_equal_their_closed_forms_where_configurations_are_unseen():
    rows = ROWS[ROWS[:, 1] != 1][:60]
    tables = [counts(TRUTH, name, rows).reshape(-1, size) for name, size in SIZES.items()]
    likelihood = sum(-row.sum() * stats.entropy(row) for t in tables for row in t if row.any())
    free = 1 + 2 + 6 + 4

    def predicted_in_turn(each):
        return sum(
            np.log(special.poch(each(t), row)).sum()
            - np.log(special.poch(each(t) * len(row), row.sum()))
            for t in tables
            for row in t
        )

    expected = {
        "bic": likelihood - free * np.log(60) / 2,
        "aic": likelihood - free,
        "k2": predicted_in_turn(lambda t: 1),
        learning.BDeu(5): predicted_in_turn(lambda t: 5 / t.size),
    }
    for score, value in expected.items():
        assert learning.score(TRUTH, rows, score) == pytest.approx(value, rel=1e-12)


@functools.cache
def every_network():
    pairs, found = list(itertools.combinations(SIZES, 2)), []
    for ways in itertools.product((0, 1, -1), repeat=6):
        graph = nx.DiGraph([pair[::way] for pair, way in zip(pairs, ways, strict=True) if way])
        if nx.is_directed_acyclic_graph(graph):
            found.append(network({name: list(graph.pred[name]) for name in graph}))
    return found


def arcs(net):
    return {(parent, name) for name, _ in net.variables for parent in net.parents(name)}


def test_equivalence_classes_of_all_graphs_of_four_variables():
    classes = {}
    for net in every_network():
        skeleton = frozenset(map(frozenset, arcs(net)))
        pairs = (
            (n, frozenset(p)) for n in SIZES for p in itertools.combinations(net.parents(n), 2)
        )
        colliders = frozenset(own for own in pairs if own[1] not in skeleton)
        classes.setdefault((skeleton, colliders), []).append(net)
    assert len(classes) == 185
    for members in classes.values():
        assert all(set(cpdag(net).edges) == set().union(*map(arcs, members)) for net in members)
        assert equivalent(members[0], members[-1])
    assert structural_hamming_distance(TRUTH, network({"c": "a", "d": "c"})) == 3


SEARCHES = [
    None,
    learning.HillClimbing(tabu=3, restarts=5),
    learning.Annealing(300, 30.0),
    learning.EquivalenceSearch(),
    learning.K2Search(),
]
TABLE = pd.DataFrame(ROWS, columns=list(SIZES))


@functools.cache
def every_score(score):
    return {frozenset(arcs(net)): learning.score(net, ROWS, score) for net in every_network()}


@pytest.mark.parametrize("score", ["bic", "bdeu"])
@pytest.mark.parametrize("method", SEARCHES, ids=repr)
def test_a_search_finds_the_best_of_all_graphs(method, score):
    fit = tx.learn_network(TABLE, score=score, method=method)
    assert every_score(score)[frozenset(arcs(fit.model))] == pytest.approx(
        max(every_score(score).values()), rel=1e-12
    )
    assert fit.history[0] == pytest.approx(learning.score(fit.model, ROWS, score))


@pytest.mark.parametrize("method", [*SEARCHES, learning.HillClimbing(tabu=0)], ids=repr)
def test_a_search_keeps_the_rules(method):
    rules = {"required": [("a", "d")], "forbidden": [("b", "c")], "max_parents": 1}
    net = tx.learn_network(TABLE, method=method, **rules).model
    assert {("a", "d")} < arcs(net) and ("b", "c") not in arcs(net)
    assert all(len(net.parents(name)) <= 1 for name in SIZES)


def test_trees_are_the_likeliest_of_their_kinds():
    naive = {("c", name) for name in "abd"}
    kinds = {
        learning.ChowLiu(): lambda net: all(len(net.parents(n)) < 2 for n in SIZES),
        learning.TreeAugmented("c"): lambda net: (
            naive <= arcs(net) and all(len(net.parents(n)) < 3 for n in SIZES)
        ),
        learning.NaiveBayes("c"): lambda net: arcs(net) == naive,
    }
    for method, is_of_kind in kinds.items():
        found = tx.learn_network(TABLE, method=method).model
        best = max(tx.fit(net, ROWS).history[0] for net in filter(is_of_kind, every_network()))
        assert is_of_kind(found) and tx.fit(found, ROWS).history[0] == pytest.approx(best)


def test_a_graph_from_rows_that_all_have_gaps():
    # On 4,000 such rows, a chain scores within three nats of the truth.
    table = pd.DataFrame(drawn(16_000)[1], columns=list(SIZES)).replace(-1, np.nan)
    net = tx.learn_network(table).model
    assert equivalent(net, TRUTH) and stats.entropy(probabilities(TRUTH), probabilities(net)) < 0.01


def test_heavy_rows_with_gaps_bring_no_arcs_and_a_wide_graph_says_that_it_is_rough(monkeypatch):
    monkeypatch.setattr("tractax.learning.networks.structure._MOST_EXACT", 0)
    cells = np.array(list(itertools.product([-1, 0, 1], repeat=3)))
    fit = tx.learn_network(cells, weights=np.full(27, 1000), method=learning.HillClimbing())
    assert not arcs(fit.model) and not fit.converged
    assert_allclose(np.exp(fit.model.parameters), 0.5, atol=0.02)


def test_many_rows_are_searched_by_a_sample_and_scored_whole():
    rows, _ = drawn(40_000)
    fit = tx.learn_network(pd.DataFrame(rows, columns=list(SIZES)))
    assert equivalent(fit.model, TRUTH)
    assert fit.history[0] == pytest.approx(learning.score(TRUTH, rows), 1e-12)


def test_weights_that_a_prior_would_swamp_are_refused():
    for call in (functools.partial(tx.fit, method=learning.TableSVI()), learning.table_posterior):
        with pytest.raises(tx.EvidenceError, match="add up to 1"):
            call(START, ROWS, weights=np.full(4000, 1 / 4000))


def test_weights_count_rows():
    cells = TABLE.value_counts().reset_index()
    weighted = tx.learn_network(cells[list(SIZES)], weights=cells["count"])
    assert_allclose(weighted.history, tx.learn_network(TABLE).history)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [("a", "b"), ("b", "a")]}, "cycle"),
        ({"required": [("a", "b")], "forbidden": [("a", "b")]}, "both required and forbidden"),
        ({"required": ("a", "b")}, "list of pairs"),
        ({"score": "bid"}, "one of 'bic'"),
        ({"method": learning.K2Search("b")}, "lacks 'a'"),
        ({"method": learning.ChowLiu(), "forbidden": [("a", "b")]}, "no rules"),
    ],
)
def test_a_search_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(tx.TractaxError, match=message):
        tx.learn_network(TABLE, **options)


def test_the_default_search_reaches_the_score_of_alarm(data):
    alarm = tx.load(data / "networks/alarm.bif.gz")
    rows = np.asarray(tx.sample(KEY, alarm, shape=10_000))
    assert learning.score(tx.learn_network(rows).model, rows) >= learning.score(alarm, rows)
