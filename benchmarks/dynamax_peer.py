"""dynamax's side of the benchmarks of sequences, which runs in `PEER_PYTHON`."""

import json
import statistics
import sys
import time

import jax
import numpy as np
from dynamax.hidden_markov_model import inference as markov
from dynamax.linear_gaussian_ssm import inference as kalman


def hidden_markov(initial, transition, means, y):
    if y.ndim == 2:
        return jax.vmap(hidden_markov, (None, None, None, 0))(initial, transition, means, y)
    logs = jax.scipy.stats.norm.logpdf(y[:, None], means)
    if job == "viterbi":
        return markov.hmm_posterior_mode(initial, transition, logs)
    return markov.hmm_smoother(initial, transition, logs).smoothed_probs


def smoother(*arrays):
    found = kalman.lgssm_smoother(kalman.make_lgssm_params(*arrays[:-1]), arrays[-1])
    return found.smoothed_means, found.smoothed_covariances


def gradient(*arrays):
    def likelihood(parameters):
        return kalman.lgssm_filter(
            kalman.make_lgssm_params(*parameters), arrays[-1]
        ).marginal_loglik

    found = jax.grad(likelihood)(arrays[:-1])
    return found[2], found


given, job = [*map(jax.numpy.asarray, np.load(sys.argv[1]).values())], sys.argv[2]
call, times = jax.jit({"smoother": smoother, "gradient": gradient}.get(job, hidden_markov)), []
while len(times) < 4 or sum(times[1:]) < 0.5:
    start = time.perf_counter()
    found = jax.block_until_ready(call(*given))
    times.append(time.perf_counter() - start)
answer = found[0][:16].tolist() if isinstance(found, tuple) else None
print(json.dumps({"ms": 1e3 * statistics.median(times[1:]), "answer": answer}))
