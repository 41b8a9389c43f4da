"""Our own format, and fits that go on from a file."""

import json
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy
from numpy.testing import assert_allclose
from scipy import stats

import tractax as tx
from tests.io.specimens import BITS, CODE, FOLDER, POINTS, SPECIMENS, families, layered
from tractax.blocks.algebra.expressions import Expression
from tractax.blocks.factors.factor import Factor
from tractax.expfam.distribution import Distribution
from tractax.graphs.model import GraphicalModel
from tractax.io.native import KINDS


def old(name):
    return tx.load(FOLDER / f"{name}.tractax", code=CODE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tractax"


@pytest.mark.parametrize("name", SPECIMENS)
def test_a_file_of_version_one_opens_and_is_saved_whole(name, path):
    tx.save(first := old(name), path)
    assert_same(first, tx.load(path, code=CODE))


def assert_same(first, second):
    def bits(x):
        if not hasattr(x, "dtype"):
            return x
        x = np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x)
        return x.dtype, x.shape, x.tobytes()

    (ours, tree), (theirs, other) = map(jax.tree.flatten, (first, second))
    assert tree == other and ours and list(map(bits, ours)) == list(map(bits, theirs))
    assert list(map(type, ours)) == list(map(type, theirs))


def test_every_class_that_a_model_can_hold_is_a_kind():
    def leaves_below(kind):
        below = [own for own in kind.__subclasses__() if own.__module__.startswith("tractax")]
        return set().union(*map(leaves_below, below)) if below else {kind}

    roots = (tx.blocks.Model, Factor, Expression, Distribution, GraphicalModel)
    others = set().union(*map(leaves_below, roots)) - set(KINDS.values())
    assert {own.__name__ for own in others} == {"_Potentials"}  # which is made anew at each step


def test_every_kind_has_a_file_of_version_one():
    seen = set()
    for file in FOLDER.iterdir():
        with safetensors.safe_open(file, "numpy") as opened:
            entries = json.loads(opened.metadata()["entries"])
        seen |= {own[0] for tag, own in entries if tag == "record"}
        seen |= {own for tag, own in entries if tag == "code"}
    assert set(KINDS) - seen == {"Family"}


def test_old_files_mean_what_they_meant():
    assert eqx.tree_equal(old("families"), families(), rtol=1e-6)
    for name in ("network", "factor_graph", "compiled"):
        assert_allclose(tx.marginals(old(name), {"smoke": "yes"})["lung"], [0.1, 0.9], 1e-5)
    density = stats.norm([0, 1], 3).pdf(2) @ [0.25, 0.75]
    assert_allclose(tx.log_prob(old("written"), {"heat": 2.0}), np.log(density), 1e-6)
    assert_allclose(tx.log_prob(old("layered"), BITS), tx.log_prob(layered(), BITS), 1e-5)
    # With two components of one prior, the posterior means average to near that of the rows.
    mixture = old("mixture").model
    assert_allclose(mixture.sizes @ mixture.means / 12, POINTS.mean(axis=0), atol=0.05)


def test_every_bit_and_every_name_is_kept(path):
    names = ['a "b" <c> & d', "雨\n", "\udc80", ""]
    net = tx.BayesNet.from_tables({names[0]: names}, {names[0]: ((), [0, 0.1, 0.2, 0.7])})
    odd = [
        np.float32([-0.0, np.nan, 1e-45]),
        jnp.bfloat16([1.5]),
        np.zeros((0, 2), int),
        np.int8(3),
    ]
    with jax.enable_x64(True):
        doubles = jnp.array([1 + 2**-50])
    tx.save({"net": net, "odd": odd, "doubles": doubles, 3: (None, -np.inf, 2**70)}, path)
    found = tx.load(path)
    assert eqx.tree_equal(found["net"], net) and found[3] == (None, -np.inf, 2**70)
    for x, y in zip([*odd, doubles], [*found["odd"], found["doubles"]], strict=True):
        assert (x.dtype, x.shape, np.asarray(x).tobytes()) == (
            y.dtype,
            y.shape,
            np.asarray(y).tobytes(),
        )


def test_code_of_ones_own_is_asked_for_by_name():
    with pytest.raises(tx.FormatError, match=r"your own (bonus|label); pass that in code="):
        tx.load(FOLDER / "own_model.tractax")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    tx.save(net := tx.models.asia(), path)
    before = path.read_bytes()
    with pytest.raises(tx.ModelError, match="outside jit"):
        jax.jit(lambda own: tx.save(own, path))(net)
    with pytest.raises(tx.ModelError, match="a set cannot be saved"):
        tx.save({1}, path)
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tx.save(net.to_factor_graph(), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_damaged_or_foreign_file_is_refused(path):
    whole, rng = (FOLDER / "compiled.tractax").read_bytes(), random.Random(0)
    for _ in range(200):
        at = rng.randrange(len(whole))
        changed = whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(rng.choice([changed, whole[:at]]))
        with pytest.raises(tx.FormatError):
            tx.load(path)
    for metadata, message in [
        ({}, "not written by"),
        ({"format": "tractax", "version": "2"}, "upgrade"),
    ]:
        safetensors.numpy.save_file({"a": np.zeros(1)}, path, metadata or None)
        with pytest.raises(tx.FormatError, match=message):
            tx.load(path)


def test_a_loop_goes_on_from_a_saved_state(path):
    method = tx.learning.Descent(
        optax.inject_hyperparams(optax.adam)(lambda n: 0.1 / (1 + n)), rows=12
    )
    tx.save(state := method.step(method.init(jax.random.key(0), layered(), BITS), BITS)[0], path)
    assert_same(method.step(state, BITS), method.step(tx.load(path), BITS))


def test_a_fit_goes_on_from_its_checkpoint(path):
    reads = []

    def stream():
        reads.append(1)
        return iter([BITS[:6], BITS[6:]])

    def fit(passes, rate=0.1, **options):
        method = tx.learning.Descent(optimisers[rate], rows=12)
        return tx.fit(layered(), stream, method=method, valid=BITS[::2], passes=passes, **options)

    optimisers = {
        rate: optax.adam(optax.piecewise_constant_schedule(0.1, {9: rate})) for rate in (0.1, 0.2)
    }
    whole = fit(12)
    fit(9, checkpoint=path), fit(2, checkpoint=path)
    reads.clear()
    assert eqx.tree_equal(fit(12, checkpoint=path), whole) and len(reads) < 9
    assert eqx.tree_equal(fit(12, 0.2, checkpoint=path), fit(12, 0.2))
    with pytest.raises(tx.FormatError, match="is a checkpoint"):
        tx.load(path)
    tx.save(whole, path)
    with pytest.raises(tx.FormatError, match="not a checkpoint"):
        fit(12, checkpoint=path)
