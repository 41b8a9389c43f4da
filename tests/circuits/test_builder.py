"""Circuits written by hand: their properties, and what is refused."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests import circuitry
from tests.circuitry import SIZES, asked, table_of, whole
from tractax.circuits import Indicator, Leaf, Product, Sum, build, normalise, smooth
from tractax.expfam import Bernoulli, Categorical, Normal

A, NOT_A, B, NOT_B = (Indicator(name, state) for name in ("v0", "v1") for state in (1, 0))


def test_variables_and_states_come_from_the_leaves():
    wet = [Leaf("wet", Bernoulli(p)) for p in (0.1, 0.8)]
    terms = [Product([Indicator("sky", s), w]) for s, w in zip(["sun", "rain"], wet, strict=True)]
    circuit = build(Product([Sum(terms, [0.7, 0.3]), Leaf("die", Categorical([0.2, 0.3, 0.5]))]))
    assert [v.name for v in circuit.variables] == ["sky", "wet", "die"]
    result = tx.marginals(circuit, {"wet": 1}).to_dict()
    assert result["sky"]["rain"] == pytest.approx(0.24 / 0.31)
    assert result["die"]["2"] == pytest.approx(0.5)


def test_a_shared_part_has_one_set_of_weights_however_deep_it_lies():
    part = Sum([A, NOT_A], [0.25, 0.75])
    for _ in range(3000):
        part = Sum([part, part], [0.5, 0.5])
    circuit = build(part)
    assert circuit.parameter_count == 6002
    assert_allclose(asked(circuit), [0.75, 0.25], rtol=1e-5)


def overlaps(part, sizes):
    if isinstance(part, Indicator):
        return False
    live = list(itertools.compress(part.children, getattr(part, "weights", itertools.repeat(1))))
    if isinstance(part, Sum) and (sum(1 * (table_of(c, sizes) > 0) for c in live) > 1).any():
        return True
    return any(overlaps(child, sizes) for child in live)


def test_determinism_agrees_with_enumeration():
    rng, sizes, found = np.random.default_rng(0), [2] * 4, []

    def node(scope):
        if len(scope) == 1:
            return Indicator(f"v{scope[0]}", rng.integers(2))
        halves = scope[: len(scope) // 2], scope[len(scope) // 2 :]
        return Sum([Product(map(node, halves)) for _ in range(2)], [0.5, 0.5])

    for _ in range(150):
        root = node([0, 1, 2, 3])
        found.append(build(root, circuitry.variables(sizes)).deterministic)
        assert found[-1] != overlaps(root, sizes)
    assert 10 < sum(found) < 140


def test_structured_decomposability():
    assert whole(circuitry.random_root(0, structured=True)).circuit.structured_decomposable
    assert not whole(circuitry.random_root(0)).circuit.structured_decomposable


def test_smoothing_keeps_the_weight_of_every_state():
    root = Sum([Product([A, B]), NOT_A], [0.4, 0.6])
    circuit = build(root, circuitry.variables([2, 2, 3]))
    assert circuit.decomposable and not circuit.smooth
    with pytest.raises(tx.MissingProperty, match=r"smoothness.*v1.*tx.circuits.smooth"):
        tx.marginals(circuit)
    assert smooth(circuit).smooth
    assert_allclose(asked(smooth(circuit)), table_of(root, [2, 2, 3]), rtol=1e-6)


def test_a_question_names_the_property_that_it_lacks():
    with pytest.raises(tx.MissingProperty, match=r"decomposability.*v0"):
        tx.log_prob(build(Product([A, Product([NOT_A, B])])))
    with pytest.raises(tx.MissingProperty, match="determinism"):
        tx.entropy(circuitry.written(0).circuit)
    with pytest.raises(tx.MissingProperty, match="determinism"):
        tx.entropy(circuitry.hidden_tree(0).circuit)


def test_without_determinism_the_best_state_is_that_of_the_heaviest_term():
    root = circuitry.random_root(4)
    best, terms = tx.most_probable(whole(root).circuit), table_of(root, SIZES, np.maximum)
    assert not best.exact
    assert terms[tuple(best.state)] == pytest.approx(terms.max())


@pytest.mark.parametrize("make", [circuitry.written, lambda s: tx.models.asia()])
def test_normalising_keeps_the_distribution(make):
    model = getattr(made := make(1), "circuit", made)
    table = asked(model)
    assert_allclose(asked(normalise(model)), table / table.sum(), rtol=1e-5)


def test_the_gradient_at_a_weight_of_zero_is_the_term_that_it_would_add():
    def log_z(weights):
        terms = [Product([A, B]), Product([A, NOT_B]), Product([NOT_A, B])]
        return tx.log_partition(build(Sum(terms, weights), normalised=False), {"v0": 1})

    assert_allclose(jax.grad(log_z)(jnp.array([0.25, 0.0, 0.75])), [4, 4, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sum([]), "takes a list"),
        (lambda: Product([A, 3]), "not 3"),
        (lambda: build(Sum([A, NOT_A], [0.5, 0.6])), "v0.*add up to 1.1"),
        (lambda: build(Sum([A, NOT_A], [1.5, -0.5])), "negative"),
        (lambda: build(Sum([A, NOT_A], [1.0])), "2 terms"),
        (lambda: build(Indicator("x", 5), {"x": 2}), "indicator"),
        (lambda: build(Sum([A, Leaf("v0", Normal(0, 1))])), "is numeric"),
        (lambda: Leaf("x", Normal(np.zeros(2), 1)), "one distribution"),
    ],
)
def test_a_malformed_circuit_is_refused(make, message):
    with pytest.raises(tx.ModelError, match=message):
        make()
