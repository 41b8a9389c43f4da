"""Pictures say what the model says, and names in them stay text."""

import shutil
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from tests.io.specimens import BITS, layered, written
from tractax import plot

ASIA = tx.models.asia()
NAMES = ['a "b" <i>', "&amp; &x; ]]>", "\\N \\", "雨 $x^$", "</td>"]
ODD = tx.BayesNet.from_tables({NAMES[0]: NAMES}, {NAMES[0]: ((), np.full(5, 0.2))})
drawn = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def texts(markup):
    found = ElementTree.fromstring(markup.encode()).iter()
    return [
        x.text.replace("\N{WORD JOINER}", "")
        for x in found
        if x.tag.endswith(("text", "td")) and x.text
    ]


@drawn
def test_a_network_shows_posteriors_and_how_they_moved(tmp_path):
    picture = plot.network(ASIA, {"smoke": "yes"}, only=["smoke", "lung", "bronc"])
    found = texts(picture.svg)
    assert found[(at := found.index("bronc")) :][:7] == [
        "bronc",
        "yes",
        "60.0%",
        "+15",
        "no",
        "40.0%",
        "-15",
    ]
    assert found[0].startswith("P(evidence) = 0.5;") and picture.dot.count("->") == 2 and at
    picture.save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@drawn
def test_circuits():
    assert {"0.25", "0.75", "sky = a"} <= set(map(str.strip, texts(plot.circuit(written()).svg)))
    assert (
        "16" in texts(plot.circuit(layered()).svg) and layered().structure.width * len(BITS.T) == 16
    )
    assert "16" in texts(tx.compile(ASIA)._repr_mimebundle_()["image/svg+xml"])


@drawn
def test_names_stay_text_in_graphs():
    for draw in (plot.network, plot.factor_graph):
        assert set(NAMES) <= set(texts(draw(ODD).svg))


def test_names_stay_text_in_tables_and_charts():
    result = tx.marginals(ODD)
    assert set(NAMES) <= set(texts(result._repr_mimebundle_()["text/html"]))
    rows = tx.most_probable(ODD, np.array([[4], [1]]))
    assert texts(rows._repr_mimebundle_()["text/html"])[1::2] == [NAMES[4], NAMES[1]]
    (axes,) = (figure := plot.marginals(result)).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == NAMES
    assert_allclose([bar.get_width() for bar in axes.patches], 0.2, 1e-6)
    with pytest.warns(UserWarning, match="missing from font"):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_learning_curve():
    fit = tx.Fit(ASIA, np.array([-3.0, -2.0, -1.5]), True)
    (line,) = plot.learning_curve({"EM": fit}).axes[0].lines
    assert line.get_xydata().tolist() == [[1, -3], [2, -2], [3, -1.5]]
    assert "image/png" in fit._repr_mimebundle_()


@pytest.mark.parametrize("lacks", ["library", "program"])
def test_without_graphviz_a_display_is_text_and_a_call_says_what_to_install(monkeypatch, lacks):
    monkeypatch.setenv("PATH", "")
    if lacks == "library":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    assert ASIA._repr_mimebundle_() == {}
    with pytest.raises(tx.MissingLibrary, match=r"install.*graphviz"):
        plot.network(ASIA, bars=False)


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(tx.QueryError, match="one row"):
        plot.network(ASIA, tx.sample(jax.random.key(0), ASIA, shape=2))
    with pytest.raises(tx.TooLarge, match="only="):
        plot.factor_graph(tx.FactorGraph.from_arrays([2] * 2000, []))
