"""Running a method for a few steps."""

import jax
import numpy as np


def run(method, model, data, steps, **options):
    """The last state, and the objectives."""
    state, history = method.init(jax.random.key(0), model, data, **options), []
    for _ in range(steps):
        state, info = method.step(state, data)
        history.append(info.objective)
    return state, np.array(history)


def assert_rises(history, rounding=2e-6):
    history = np.asarray(history)
    assert (np.diff(history) >= -rounding * abs(history[1:])).all(), history
