"""Reading and saving model files."""

import tempfile
from functools import partial
from pathlib import Path

import tractax as tx
from benchmarks import workloads
from benchmarks.circuits import public
from benchmarks.harness import Figures, once, seconds, suite

_SUFFIXES = ("bif", "bifxml", "net", "xdsl", "uai")


@suite(public(*(f"{name}.{own}" for name in ("munin", "diabetes") for own in _SUFFIXES)))
def reading(case: str, with_peers: bool) -> Figures:
    """Seconds to write a network, and to read that file."""
    net = workloads.network(Path(case).stem)
    with tempfile.TemporaryDirectory() as folder:
        figures = {"write": seconds(partial(tx.save, net, path := Path(folder, case)), 0.5)}
        figures |= {"MB": path.stat().st_size / 1e6, "read": seconds(partial(tx.load, path))}
        if with_peers:
            import pyagrum

            theirs = seconds(partial(pyagrum.loadBN, str(path)))
            figures |= {"pyAgrum": theirs, "x": theirs / figures["read"]}
    return figures


@suite(public("alarm", "pigs", "munin", "diabetes"))
def saved_circuits(name: str, with_peers: bool) -> Figures:
    """Seconds to compile a network, to save and load the circuit, and for its first answer."""
    net = workloads.network(name)
    compiling, circuit = once(partial(tx.compile, net))
    with tempfile.TemporaryDirectory() as folder:
        saving, _ = once(partial(tx.save, circuit, path := Path(folder, "circuit.tractax")))
        (loading, loaded), size = once(partial(tx.load, path)), path.stat().st_size / 1e6
    return {
        "compile": compiling,
        "save": saving,
        "MB": size,
        "load": loading,
        "load x": compiling / loading,
        "first answer": once(partial(tx.marginals, loaded))[0],
    }
