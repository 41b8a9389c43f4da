"""Charts, as Matplotlib figures."""

import functools
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tractax.core.errors import QueryError, TooLarge
from tractax.core.optional import needed
from tractax.core.results import Fit, Marginals
from tractax.core.variables import Names
from tractax.plot.style import BELIEF, FAINT, INK, LINE, percent, shown

_MOST_PANELS, _MOST_BARS, _COLUMNS = 100, 16, 4


def marginals(result: Marginals, only: Names | None = None) -> Any:
    """A panel of bars for each variable of one row; for a numeric one, its mean and deviation."""
    if not isinstance(result, Marginals) or result.probs.ndim > 1:
        raise QueryError("this takes the marginals of a graph or a circuit, for one row")
    domain = result.domain
    chosen = range(len(domain)) if only is None else domain.indices(only)
    if not 0 < len(chosen) <= _MOST_PANELS:
        raise TooLarge(f"a chart takes 1 to {_MOST_PANELS} variables; name some in only=")
    columns = min(_COLUMNS, len(chosen))
    sizes = domain.cardinalities[list(chosen)]
    tall = np.where(sizes > _MOST_BARS, 6, sizes.clip(2))
    bars = np.maximum.reduceat(tall, np.arange(0, len(chosen), columns))
    heights = 0.55 + 0.24 * bars
    figure = _figure(2.8 * columns, heights.sum())
    grid, found = (
        figure.add_gridspec(len(heights), columns, height_ratios=heights),
        result.to_dict(),
    )
    for n, (name, states) in enumerate(map(domain.variable, chosen)):
        axes, values = figure.add_subplot(grid[n]), list(found[name].values())
        axes.set_title(shown(name), loc="left", size=10, weight="bold", color=INK, parse_math=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(labelsize=9, left=False, colors=INK)
        if not states:
            _spread(axes, *values)
        elif len(states) > _MOST_BARS:
            axes.stairs(values, np.arange(len(states) + 1) - 0.5, fill=True, color=BELIEF)
            ticks = np.linspace(0, len(states) - 1, 4).round().astype(int)
            axes.set_xticks(ticks, [shown(states[at]) for at in ticks], parse_math=False)
        else:
            drawn = axes.barh(range(len(states)), values, height=0.7, color=BELIEF)
            axes.bar_label(drawn, list(map(percent, values)), padding=3, size=9, color=FAINT)
            axes.set_yticks(range(len(states)), list(map(shown, states)), parse_math=False)
            axes.set(xlim=(0, 1.35), ylim=(bars[n // columns] - 0.5, -0.5), xticks=[])
            axes.spines["bottom"].set_visible(False)
    return figure


def _spread(axes: Any, mean: float, variance: float) -> None:
    deviation = math.sqrt(max(0, variance))
    axes.errorbar(mean, 0, xerr=deviation, fmt="o", capsize=4, color=BELIEF)
    label = f"{mean:.4g} ± {deviation:.3g}"
    axes.text(0.5, 0.7, label, transform=axes.transAxes, ha="center", size=9, color=FAINT)
    axes.set(yticks=[], ylim=(-1, 2))


def learning_curve(fits: Fit | Mapping[str, Fit]) -> Any:
    """The objective at each step of a fit, or of several by name.

    Where a long curve is noisy, as from batches, it is drawn faintly under its moving mean.
    """
    named = fits if isinstance(fits, Mapping) else {"": fits}
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise QueryError("this takes the result of tx.fit, or a dict of those")
    axes, lines = (figure := _figure(6, 3.4)).add_subplot(), []
    for n, fit in enumerate(named.values()):
        history = np.asarray(fit.history, float).reshape(len(fit.history), -1)
        steps, colour = np.arange(1, len(history) + 1), f"C{n}" if n else BELIEF
        if len(history) >= 50 and (np.diff(history, axis=0) < 0).mean() > 0.2:
            axes.plot(steps, history, color=colour, alpha=0.25, linewidth=0.8)
            starts = (steps - len(history) // 20).clip(steps // 2)
            sums = np.vstack([np.zeros_like(history[:1]), history.cumsum(axis=0)])
            history = (sums[steps] - sums[starts]) / (steps - starts)[:, None]
        lines.append(
            axes.plot(steps, history, color=colour, marker="o" * (len(steps) < 30), ms=4)[0]
        )
    axes.set(xlabel="step", ylabel="objective, nats")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.ticklabel_format(useOffset=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color=LINE, linewidth=0.5)
    if isinstance(fits, Mapping):
        for label in axes.legend(lines, [shown(str(x)) for x in fits], frameon=False).get_texts():
            label.set_parse_math(False)
    return figure


def _figure(width: float, height: float) -> Any:
    return _figure_type()(figsize=(width, height), layout="constrained")


@functools.cache
def _figure_type() -> type:
    class Figure(needed("matplotlib.figure").Figure):
        """A notebook shows it once, whether or not pyplot is in use."""

        def _repr_png_(self) -> bytes:
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    return Figure
