"""Published networks against pyAgrum in float64, and competition instances against their keys."""

import gzip
import math

import jax
import numpy as np
import pyagrum
import pytest
from numpy.testing import assert_allclose

import tractax as tx
from benchmarks import peers, workloads

WIDE = ("barley", "munin1", "link", "alarm")  # the first three would run slowly unoptimised


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.optimised] * (n in WIDE)) for n in workloads.NETWORKS],
)
def test_marginals_in_both_precisions(data, name):
    with jax.enable_x64(True):
        net = workloads.network(name)
        rows = workloads.random_rows(net, 2)
        expected = list(map(peers.pyagrum(peers.tables_of(net)), rows))
        assert_allclose(jax.jit(tx.marginals)(net, rows).probs, expected, rtol=0, atol=1e-9)
    found = jax.jit(tx.marginals)(workloads.network(name), rows.astype(np.int32)).probs
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["alarm", "hailfinder", "pathfinder"])
def test_tables_are_read_as_pyagrum_reads_them(data, tmp_path, name):
    (path := tmp_path / "net.bif").write_bytes(
        gzip.decompress(workloads.network_path(name).read_bytes())
    )
    theirs, net = pyagrum.loadBN(str(path)), tx.load(path)
    for (child, states), (_, table) in zip(net.variables, peers.tables_of(net), strict=True):
        assert states == tuple(theirs.variable(child).labels())
        expected = theirs.cpt(child).reorganize([child, *reversed(net.parents(child))]).toarray()
        assert_allclose(table, expected, atol=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "Alchemy_11",
        "Grids_12",
        "ObjectDetection_11",
        "Pedigree_11",
        "Promedus_14",
        "Segmentation_11",
    ],
)
def test_competition_instances(data, name):
    """`make bench` checks all of them; these are the quick ones of each family."""
    stem = data / "uai" / f"{name}.uai"
    graph = tx.load(f"{stem}.gz")
    answer = tx.marginals(graph, tx.evidence(graph, f"{stem}.evid"))
    log10_z, probs = workloads.published(stem)
    assert answer.log_partition / math.log(10) == pytest.approx(log10_z, rel=1e-5, abs=1e-4)
    assert_allclose(answer.probs, probs, rtol=0, atol=1e-4)
