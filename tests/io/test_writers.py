"""What we write and convert, as other libraries read it. A round trip would hide a swapped axis."""

import networkx as nx
import numpy as np
import pyagrum as gum
import pytest
from numpy.testing import assert_allclose
from pgmpy import readwrite
from pgmpy.factors.discrete import TabularCPD

import tractax as tx

RNG = np.random.default_rng(0)
STATES = {"c": ["u", "v"], "a": ["p", "q", "r"], "b": ["w", "x", "y", "z"]}
TABLES = {
    "c": (["b", "a"], RNG.dirichlet([1, 1], (4, 3))),
    "a": ([], np.array([0.25, 0, 0.75])),
    "b": (["a"], np.array([[1e-12, 0.5, 0.25, 0.25], [0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])),
}
NET = tx.BayesNet.from_tables(STATES, TABLES)
JOINT = np.einsum("bac,a,ab->cab", *(table for _, table in TABLES.values()))
WEIGHTS = RNG.random((4, 3)), RNG.random((2, 3)), RNG.random((3, 2))
GRAPH = tx.FactorGraph.from_tables(
    STATES, zip([[*"ba"], [*"ca"], [*"ac"]], map(np.log, WEIGHTS), strict=True)
)
PRODUCT = np.einsum("ba,ca,ac->cab", *WEIGHTS)
SUFFIXES = [".bif", ".bifxml", ".net", ".xdsl", ".uai", ".xml.gz"]


def weights_of(model):
    rows = np.array(list(np.ndindex(2, 3, 4)))
    structure, logs = model.structure, np.append(np.float64(model.log_weights()), -np.inf)
    parts = (
        logs[structure.parameters(f)][*rows.T[list(structure.scope(f))]]
        for f in range(structure.factor_count)
    )
    return np.exp(sum(parts)).reshape(2, 3, 4)


def by_pgmpy(factors):
    product = np.prod([own.to_factor() if isinstance(own, TabularCPD) else own for own in factors])
    return np.vectorize(
        lambda *at: product.get_value(**{n: STATES[n][i] for n, i in zip("cab", at, strict=True)})
    )(*np.indices((2, 3, 4)))


def by_pyagrum(tensors):
    def weight(*at):
        return np.prod(
            [
                own[{n: i for n, i in zip("cab", map(int, at), strict=True) if n in own.names}]
                for own in tensors
            ]
        )

    return np.vectorize(weight)(*np.indices((2, 3, 4)))


@pytest.mark.parametrize(
    ("suffix", "reader"),
    [
        (".bif", "BIFReader"),
        (".xml", "XMLBIFReader"),
        (".net", "NETReader"),
        (".xdsl", "XDSLReader"),
    ],
)
def test_pgmpy_reads_what_we_write(tmp_path, suffix, reader):
    tx.save(NET, path := tmp_path / f"a{suffix}")
    assert_allclose(by_pgmpy(getattr(readwrite, reader)(str(path)).get_model().cpds), JOINT, 1e-5)


@pytest.mark.parametrize("suffix", [".bif", ".bifxml", ".net"])  # it misreads XDSL and UAI
def test_pyagrum_reads_what_we_write(tmp_path, suffix):
    tx.save(NET, path := tmp_path / f"a{suffix}")
    theirs = gum.loadBN(str(path))
    assert_allclose(by_pyagrum([theirs.cpt(name) for name in "abc"]), JOINT, 1e-5)


def test_uai_has_the_last_variable_fastest(tmp_path):
    graph = tx.FactorGraph.from_tables([2, 3], [((1, 0), np.log([[1, 2], [3, 4], [5, 6]]))])
    tx.save(graph, tmp_path / "a.uai")
    assert (
        " ".join((tmp_path / "a.uai").read_text().split()) == "MARKOV 2 2 3 1 2 1 0 6 1 2 3 4 5 6"
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_name_comes_back(tmp_path, suffix):
    odd = ['a "b"', "<5 & ]]>", "雨", " pad ", "x_1", "table", "", "\\n\n\x00", "50%", "01", "1"]
    tables = {odd[1]: (odd[0], np.eye(len(odd))), odd[0]: ((), np.full(len(odd), 1 / len(odd)))}
    for net in (NET, tx.BayesNet.from_tables({odd[1]: odd, odd[0]: odd}, tables)):
        tx.save(net, path := tmp_path / f"a{suffix}")
        found = tx.load(path)
        assert found.structure == net.structure
        assert_allclose(found.parameters, net.parameters, rtol=5e-7, atol=5e-7)
    if suffix in (".bif", ".bifxml", ".net"):
        assert gum.loadBN(str(path)).sizeArcs() == 1


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(tx.FormatError, match="holds a BayesNet, not a FactorGraph"):
        tx.save(GRAPH, tmp_path / "a.bif")
    with pytest.raises(tx.ModelError, match="log weight 800"):
        tx.save(tx.FactorGraph.from_tables([2], [([0], [0, 800])]), tmp_path / "a.uai")
    with pytest.raises(tx.FormatError, match="to be saved"):
        tx.save(NET, tmp_path / "a.dne")
    assert not list(tmp_path.iterdir())


def test_conversions():
    agrum, pgm = tx.io.to_pyagrum(NET), tx.io.to_pgmpy(NET)
    assert_allclose(by_pyagrum([agrum.cpt(name) for name in "abc"]), JOINT, 1e-5)
    assert_allclose(by_pgmpy(pgm.cpds), JOINT, 1e-5)
    field, markov = tx.io.to_pyagrum(GRAPH), tx.io.to_pgmpy(GRAPH)
    assert_allclose(by_pyagrum(list(map(field.factor, field.factors()))), PRODUCT, 1e-5)
    assert_allclose(by_pgmpy(markov.factors), PRODUCT, 1e-5)
    assert pgm.check_model() and markov.check_model()
    for model, expected in ((NET, JOINT), (GRAPH, PRODUCT)):
        for library in ("pyagrum", "pgmpy", "networkx"):
            back = getattr(tx.io, f"from_{library}")(getattr(tx.io, f"to_{library}")(model))
            assert back.variables == model.variables and type(back) is type(model)
            assert_allclose(weights_of(back), expected, 1e-5)


def test_pgmpy_tables_may_order_states_differently():
    model = tx.io.to_pgmpy(NET)
    names = {"a": ["r", "q", "p"], "b": STATES["b"]}
    model.add_cpds(TabularCPD("b", 4, TABLES["b"][1][::-1].T, ["a"], [3], names))
    assert_allclose(weights_of(tx.io.from_pgmpy(model)), JOINT, 1e-5)


def test_a_plain_graph_gives_a_uniform_model():
    net = tx.io.from_networkx(nx.DiGraph([("a", "c"), ("b", "c")]), STATES)
    assert net.parents("c") == ("a", "b") and (net.table("c") == 0.5).all()
    assert tx.io.from_networkx(nx.grid_2d_graph(2, 3), 2).factor_count == 7
