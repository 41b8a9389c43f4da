"""The loop that `tx.fit` runs round a method's steps: batches, progress, and when to stop."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from tractax.blocks.bags import Bags
from tractax.blocks.data import Batch
from tractax.blocks.model import Model
from tractax.core.arrays import is_traced
from tractax.core.errors import EvidenceError, QueryError
from tractax.core.results import Fit
from tractax.expfam import MultivariateNormal, Normal
from tractax.inference import SVI, CoordinateAscent
from tractax.inference.variational.faults import explain, refuse_data
from tractax.inference.variational.memoised import Memoised
from tractax.inference.variational.method import Method, State, advance
from tractax.inference.variational.moves import BirthMerge
from tractax.inference.variational.queries import row_scores
from tractax.learning.batching import Numbered, Partition, count_of, is_stream, streamed

_BATCH_SIZE, _DOCUMENTS = 512, 256
_FIRST_ROWS = 8192
"""A method that takes batches starts from so many rows, if they are in memory."""
_ROUND = 100
"""Steps after which held-out rows are scored, if a pass is longer."""
_PATIENCE = 5
"""Scores of held-out rows, none better than the best, after which a fit stops."""
_KEPT_NUMBERS = 2**25
"""The draws of a chain are thinned to about so many numbers."""
_QUIET_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Options:
    valid: Any
    fixed: str | Iterable[str]
    weights: Any
    batch_size: int | None
    passes: int | None
    tolerance: float | None
    progress: bool


class _Source(NamedTuple):
    """Attributes:
    method: With what it needs to know of the data's size.
    first: The rows to start from.
    deal: The batches of one more pass; none, once a stream is spent.
    """

    method: Method
    first: Numbered
    deal: Callable[[], Iterable[Numbered]]


def fit(model: Model, data: Any, key: PRNGKeyArray, method: Method | None, options: Options) -> Fit:
    method = (model._method() or CoordinateAscent()) if method is None else method
    if not isinstance(method, Method):
        raise QueryError(f"method must be such as tx.inference.SVI(), not {method!r}")
    if is_traced((model, key, None if is_stream(data) else data)):
        raise QueryError(
            "tx.fit runs on the host; under jit or vmap, scan a method's init and step"
        )
    if options.passes is not None and (
        not isinstance(options.passes, int | np.integer) or options.passes < 1
    ):
        raise QueryError(f"passes must be a positive whole number, not {options.passes!r}")
    if method._draws and (options.weights is not None or options.valid is not None):
        raise QueryError("BlockGibbs takes no weights= and no valid=")
    if is_stream(data):
        model, source = _stream(model, data, method, options)
    else:
        model = model._meeting(data)
        source = _in_memory(jax.random.fold_in(key, 0), model, data, method, options)
    result = _run(key, model, source, options)
    larger = result.model._enlarged() if isinstance(method, BirthMerge) else None
    return result if larger is None else fit(larger, data, key, method, options)


def _in_memory(
    key: PRNGKeyArray, model: Model, data: Any, method: Method, options: Options
) -> _Source:
    if not method._batched:
        if options.batch_size is not None:
            raise QueryError(
                f"{type(method).__name__} takes all the rows at once; batch_size= is for SVI"
            )
        whole = Numbered(jax.device_put(model._read(data, options.weights)), None)
        return _Source(method, whole, lambda: [whole])
    rows = Partition(key, model, data, options.weights)
    if isinstance(method, Memoised):
        given = options.batch_size and count_of(rows.rows, options.batch_size)
        count = min(rows.rows, method.batches or given or min(count_of(rows.rows, _BATCH_SIZE), 20))
        method, size = Memoised(count, sweeps=method.sweeps), count_of(rows.rows, count)
    else:
        usual = _DOCUMENTS if rows.counted else _BATCH_SIZE
        count = count_of(rows.rows, usual if options.batch_size is None else options.batch_size)
        size = min(rows.rows, _FIRST_ROWS)
        if isinstance(method, SVI) and method.rows is None:
            method = eqx.tree_at(
                lambda svi: svi.rows, method, float(rows.rows), is_leaf=lambda x: x is None
            )
    # Sparse rows are slow to gather and small to keep.
    kept = jax.device_put(list(rows.dealt(count))) if rows.counted else None
    return _Source(method, rows.taken(0, size, size), lambda: kept or rows.dealt(count))


def _stream(model: Model, data: Any, method: Method, options: Options) -> tuple[Model, _Source]:
    if not method._batched or options.weights is not None or options.batch_size is not None:
        raise QueryError(
            "a stream of batches needs method=SVI(rows=...) or Memoised(batches=...), "
            "and takes no weights= and no batch_size="
        )
    source: Any = data if callable(data) else lambda: data
    opened = iter(source())
    if (first := next(opened, None)) is None:
        raise EvidenceError("the stream has no batches")
    model = model._meeting(first)
    again = (source() for _ in itertools.count())
    passes = itertools.chain([itertools.chain([first], opened)], again)

    def deal() -> Iterator[Numbered]:
        count = 0
        for count, part in enumerate(streamed(model, next(passes)), 1):  # noqa: B007
            yield part
        if isinstance(method, Memoised) and count not in (0, method.batches):
            raise QueryError(
                f"Memoised was told of {method.batches} batches, but the stream has {count}"
            )

    return model, _Source(method, next(streamed(model, [first])), deal)


def _run(key: PRNGKeyArray, model: Model, source: _Source, options: Options) -> Fit:
    method = source.method
    passes = options.passes or (100 if method._batched else 1000)
    state = method._begun(key, model, source.first.batch, options.fixed, source.first.numbers)
    judge = _Judge(method, state.model, options)
    history, draws, converged = [], [], False
    stride = 1 + passes * sum(x.size for x in jax.tree.leaves(state.model.beliefs)) // (
        4 * _KEPT_NUMBERS
    )
    with tqdm(
        desc=type(method).__name__,
        unit=" steps",
        delay=_QUIET_SECONDS,
        leave=False,
        disable=not options.progress,
        total=passes if method._draws else None,
    ) as bar:
        for number in range(passes):
            start, values, shortened = len(history), 0.0, False
            for (batch, numbers), before, state, info in _steps(method, state, source.deal()):  # noqa: B020
                history.append(objective := float(info.objective))
                if not np.isfinite(objective):
                    explain(before.model, batch, state.model, numbers)
                values, shortened = (
                    values + (0 if number else _values_in(batch)),
                    bool(info.shortened),
                )
                bar.set_postfix_str(f"pass {number + 1}, objective {objective:.8g}", refresh=False)
                if len(history) == 1:
                    bar.unpause()  # compiling does not make a run long
                bar.update()
                if (len(history) - start) % _ROUND == 0 and (converged := judge.has_peaked(state)):
                    break
            if converged or len(history) == start:
                break
            if method._draws:
                draws += [state.model.beliefs] * (number >= passes // 2 and number % stride == 0)
            elif judge.has_peaked(state) or judge.is_level(state, history[start:], values):
                converged = not shortened
                break
    if method._draws:
        stacked = state.model._believing(
            jax.tree.map(lambda *x: np.stack(x), *(draws or [state.model.beliefs]))
        )
        return Fit(
            state.model,
            jnp.asarray(history),
            jnp.asarray(_is_stationary(history)),
            jax.tree.map(jnp.asarray, dict(stacked)),
        )
    return Fit(judge.best(state), jnp.asarray(history), jnp.asarray(converged))


def _steps(
    method: Method, state: State, parts: Iterable[Numbered]
) -> Iterator[tuple[Numbered, State, State, Any]]:
    """One step behind, so that the next batch is read while the device works."""
    pending = []
    for part in parts:
        before, (state, info) = state, advance(method, state, part.batch)
        yield from pending
        pending = [(part, before, state, info)]
    yield from pending


class _Judge:
    """The stopping rules: an objective that is level, and held-out rows that get no likelier."""

    def __init__(self, method: Method, model: Model, options: Options) -> None:
        self.method, self.levels, self.values = method, [], 0.0
        self.tolerance = (
            (1e-4 if isinstance(method, SVI) else 1e-6)
            if options.tolerance is None
            else options.tolerance
        )
        self.valid = None if options.valid is None else jax.device_put(model._read(options.valid))
        self.recent: list[Model] = []
        self.leader, self.score, self.behind, self.scored = None, -np.inf, 0, -1

    def is_level(self, state: State, objectives: list[float], values: float) -> bool:
        if isinstance(self.method, BirthMerge):
            return self.tolerance > 0 and bool(state.memory.exhausted)
        self.values, self.recent = self.values + values, [*self.recent[-2:], state.model]
        self.levels.append(np.mean(objectives) if isinstance(self.method, SVI) else objectives[-1])
        rounding = np.finfo(jnp.result_type(float)).eps * abs(self.levels[-1])
        gains = np.diff(self.levels[-3:])
        if not isinstance(self.method, SVI) and (gains < -1000 * rounding).any():
            return False  # an objective that should rise has been lost in rounding
        is_flat = len(gains) == 2 and (gains <= self.tolerance * self.values + rounding).all()
        return bool(
            is_flat and self.tolerance > 0 and (self.method._batched or not _creeps(*self.recent))
        )

    def has_peaked(self, state: State) -> bool:
        if self.valid is None or int(state.step) == self.scored:
            return False
        score, self.scored = (
            float(row_scores(state.model._predictor(), self.valid).sum()),
            int(state.step),
        )
        if np.isnan(score):
            refuse_data(state.model, self.valid)
        self.behind = (
            0 if score > self.score + self.tolerance * _values_in(self.valid) else self.behind + 1
        )
        if score >= self.score:
            self.leader, self.score = state.model, score
        return self.behind >= _PATIENCE and not isinstance(self.method, BirthMerge)

    def best(self, state: State) -> Model:
        return state.model if self.leader is None else self.leader


def _creeps(*models: Model) -> bool:
    """Whether normal blocks, in three steps running, are still far from where they are heading.

    Blocks that trade off against each other move along a ridge in steps too small for the objective
    to show. Beside local normal blocks, a ridge is a rotation that changes nothing.
    """
    normal = [b for b in models[0]._blocks.values() if b.family in (Normal, MultivariateNormal)]
    if not normal or any(block.child.local for block in normal):
        return False
    paths = [[model.beliefs[block.name].family for model in models] for block in normal]
    first, second = np.hstack(
        [
            np.diff([np.ravel(x.loc) for x in path], axis=0) / np.sqrt(np.ravel(path[-1].variance))
            for path in paths
        ]
    )
    ratio = first @ second / (first @ first) if first.any() else 0
    return abs(second).max() * ratio > max(1 - ratio, 1e-4)  # the rest of a geometric series


def _values_in(batch: Batch) -> float:
    """How many numbers, or words, the rows hold."""
    weight = float(np.sum(np.asarray(batch.weights))) / batch.rows
    return weight * sum(
        float(np.asarray(x.counts).sum()) if isinstance(x, Bags) else x.size
        for x in batch.columns.values()
    )


def _is_stationary(history: list[float]) -> bool:
    """Whether the split R-hat of the log joint, over the second half of a chain, is below 1.05."""
    if (length := len(history) // 4) < 10:
        return False
    halves = np.reshape(history[-2 * length :], (2, length))
    return bool(
        halves.mean(axis=1).var(ddof=1) <= (1.05**2 - 1) * halves.var(axis=1, ddof=1).mean()
    )
