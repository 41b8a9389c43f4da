import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import tractax as tx
from tractax.models import DirichletProcess, PitmanYor

PARTITIONS = np.array(
    [
        x
        for x in itertools.product(range(5), repeat=5)
        if all(x[n] <= max(x[:n], default=-1) + 1 for n in range(5))
    ]
)


def seated(labels, concentration, discount):
    chance = 1.0
    for n, label in enumerate(labels[1:], 1):
        size = (labels[:n] == label).sum()
        weight = size - discount if size else concentration + discount * len(set(labels[:n]))
        chance *= weight / (concentration + n)
    return chance


@pytest.mark.parametrize("numbers", [(1.5, 0.0), (0.5, 0.4), (-0.2, 0.6)])
def test_partitions_weights_and_counts_agree(numbers):
    process, keys = PitmanYor(*numbers), jax.random.split(jax.random.key(0), 20_000)
    chances = np.array([seated(labels, *numbers) for labels in PARTITIONS])
    assert_allclose(np.exp(process.partition_log_prob(7 - PARTITIONS[:, ::-1])), chances, rtol=1e-5)
    assert_allclose(process.expected_clusters(5), chances @ (PARTITIONS.max(axis=1) + 1), rtol=1e-5)
    draws = np.asarray(jax.vmap(lambda key: process.sample_partition(key, 5))(keys))
    counts = (draws[:, None] == PARTITIONS).all(axis=-1).sum(axis=0)
    assert stats.chisquare(counts, len(keys) * chances).pvalue > 1e-3
    weights = np.float64(jax.vmap(lambda key: process.sample_weights(key, 2))(keys[:2000]))
    second = stats.beta(1 - numbers[1], numbers[0] + 2 * numbers[1])
    assert stats.kstest(weights[:, 1] / (1 - weights[:, 0] + 1e-12), second.cdf).pvalue > 1e-3


def test_bad_parameters():
    for make in (
        lambda: DirichletProcess(0),
        lambda: PitmanYor(1, 1),
        lambda: PitmanYor(-0.6, 0.5),
    ):
        with pytest.raises(tx.ModelError, match="concentration > -discount"):
            make()
