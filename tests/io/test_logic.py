"""SDD, PSDD and d-DNNF files."""

import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx

VTREE = "c a comment\nvtree 5\nL 0 1\nL 2 2\nL 4 3\nI 3 2 4\nI 1 0 3\n"
# Each is x1 ? x2 : true, over three variables.
SDD = "sdd 5\nL 1 0 1\nL 2 0 -1\nL 3 2 2\nT 4\nD 0 1 2 1 3 2 4\n"
C2D = "nnf 5 4 3\nL 1\nL 2\nA 2 0 1\nL -1\nO 1 2 2 3\n"
D4 = "o 1 0\nt 2 0\n1 2 1 2 0\n1 2 -1 0\n"
PSDD = (
    f"psdd 6\nL 1 0 1\nL 2 0 -1\nT 3 2 2 {math.log(0.9)}\nT 4 4 3 {math.log(0.2)}\n"
    f"D 5 3 1 3 4 0.0\nD 0 1 2 1 5 {math.log(0.25)} 2 5 {math.log(0.75)}\n"
)


@pytest.fixture
def load(tmp_path):
    def loaded(suffix, text, vtree=VTREE, **options):
        (tmp_path / "f.vtree").write_text(vtree)
        (tmp_path / f"f.{suffix}").write_text(text, newline="")
        return tx.load(tmp_path / f"f.{suffix}", **options)

    return loaded


@pytest.mark.parametrize(
    ("suffix", "text", "options"),
    [("sdd", SDD, {}), ("nnf", C2D.replace("\n", "\r\n\r\n"), {}), ("nnf", D4, {"variables": 3})],
)
def test_weighted_counts_and_their_gradients_at_zero(load, suffix, text, options):
    circuit, weights = load(suffix, text, **options), jnp.array([[0.5, 0, 2], [0.25, 3, 0.5]])
    models = np.array([x for x in itertools.product((0, 1), repeat=3) if x[1] or not x[0]], bool)

    def expected(weights):
        return jnp.log(jnp.where(models, weights[:1], weights[1:]).prod(axis=1).sum())

    assert tx.log_model_count(circuit) == pytest.approx(math.log(6))
    value, gradient = jax.value_and_grad(lambda w: tx.log_model_count(circuit, *w))(weights)
    assert value == pytest.approx(expected(weights))
    assert_allclose(gradient, jax.grad(expected)(weights), rtol=1e-5)


def test_a_psdd(load):
    assert np.exp(tx.log_prob(load("psdd", PSDD), [1, 0, 1])) == pytest.approx(0.25 * 0.1 * 0.2)


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("sdd", SDD.replace("2 1 3 2 4", "2 1 3 2 9"), "line 6: node 9 is not defined"),
        ("sdd", SDD.replace("2 1 3 2 4", "2 1 3 1 4"), "line 6.*determinism"),
        ("sdd", SDD.replace("2 1 3 2 4", "2 3 1 2 4"), "line 6.*vtree puts elsewhere"),
        ("sdd", SDD.replace("T 4", "T 3"), "line 5: node 3 is defined twice"),
        ("sdd", SDD.replace("2 2\n", "2 7\n"), "line 4: 7 is no literal"),
        ("sdd", SDD[: SDD.index("D")], "line 1: the header counts 5"),
        ("psdd", PSDD.replace("4 0.0", "4 -1.0"), "line 6.*add up to 0.36"),
        ("psdd", PSDD[: PSDD.index("D 0")], "smoothness"),
        ("nnf", C2D.replace("A 2 0 1", "A 2 0 0"), "line 4.*decomposability"),
        ("nnf", C2D.replace("A 2 0 1", "A 3 0 1"), "line 4.*count its children"),
        ("nnf", C2D.replace("L 2", "L two"), "line 3.*whole numbers"),
        ("nnf", D4 + "1 1 3 0\n", "line 1: node 1 is below itself"),
        ("nnf", D4[:-3], "line 4.*ends with 0"),
        ("nnf", "c nothing\n", "nothing but comments"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(load, suffix, text, message):
    with pytest.raises(tx.FormatError, match=message):
        load(suffix, text)


def test_a_malformed_vtree_is_refused_with_its_line(load):
    with pytest.raises(tx.FormatError, match=r"f.vtree, line 6: both children have variable 2"):
        load("sdd", SDD, VTREE.replace("L 4 3", "L 4 2"))


@pytest.fixture(scope="module")
def answers(data):
    return json.loads((data / "circuits/answers.json").read_text())


def test_published_model_counts(data, answers):
    counts = {name: own["model_count"] for name, own in answers.items() if "model_count" in own}
    assert len(counts) == 9
    for name, count in counts.items():
        circuit = tx.load(data / "circuits" / name)
        assert len(circuit.variables) == answers[name]["vars"]
        assert tx.log_model_count(circuit) == pytest.approx(math.log(count), rel=1e-6)


@pytest.mark.parametrize("name", ["nltcs.clt", "nltcs", "tretail", "bnetflix"])
def test_published_likelihoods(data, answers, name):
    rows = np.load(data / f"density/{name.split('.')[0]}.npz")["test"]
    found = np.float64(tx.log_prob(tx.load(data / f"circuits/{name}.psdd"), rows))
    assert found.mean() == pytest.approx(answers[f"{name}.psdd"]["mean_test_ll"], rel=1e-6)


def test_published_probabilities(data, answers):
    little = answers["little_4var.psdd"]
    circuit = tx.load(data / "circuits/little_4var.psdd")
    assert_allclose(np.exp(tx.log_prob(circuit, np.array(little["x"]))), little["p"], rtol=1e-5)
    asia = tx.load(data / "circuits/asia.uai.psdd")
    states = np.array(list(itertools.product((0, 1), repeat=len(asia.variables))))
    assert np.exp(tx.log_prob(asia, states)).sum() == pytest.approx(1, rel=1e-5)


def test_the_models_of_a_psdd_are_counted_without_its_weights(load):
    assert np.exp(tx.log_model_count(load("psdd", PSDD))) == pytest.approx(8)


def test_a_cut_psdd_without_a_vtree_is_refused(tmp_path):
    (tmp_path / "cut.psdd").write_text("psdd 3\nT 0 0 1 -0.5\n")
    with pytest.raises(tx.FormatError, match="cut short"):
        tx.load(tmp_path / "cut.psdd")
