"""The sizes of steps and tiles. They change the speed and never the answer.

They come from sweeps over the networks in `benchmarks`.
"""

from tractax.circuits.plan import Plan
from tractax.circuits.tape.format import Tape
from tractax.core.devices import wants_wide_steps
from tractax.core.tiling import VECTOR_ROWS

_PAGES = {300: 4, 1000: 8, 3000: 16, 30_000: 32, 100_000: 64, 200_000: 256, 5_000_000: 512}
"""The page for plans of fewer than so many nodes. A larger one has more padding in each wave."""
_LARGEST_PAGE = 1024
FULL_TILE = 128
"""The most rows in a tile on a CPU."""
_MOST_VALUES, _MOST_WIDE_VALUES = 2**27, 2**29
"""The most addresses times rows in a tile, unless it has one row: on a CPU, and elsewhere."""
WIDER, WIDE_FAN_IN = 4, 4

StepShape = tuple[int, tuple[int, ...]]


def step_shape(plan: Plan) -> StepShape:
    """The nodes in a page, and the fan-ins of steps. Each fan-in adds to the compile time."""
    nodes = plan.node_count
    page = next((page for below, page in _PAGES.items() if nodes < below), _LARGEST_PAGE)
    if wants_wide_steps():
        return WIDER * page, (WIDE_FAN_IN,)
    return page, (2, 4) if nodes < 3000 else (2, 4, 8)


def tile_rows(tape: Tape) -> int:
    if wants_wide_steps():
        return max(1, min(2**17, _MOST_WIDE_VALUES // tape.size))
    # A step on many nodes is large enough with fewer rows, which miss the cache less.
    cached = max(VECTOR_ROWS, min(FULL_TILE, 2**14 // tape.page_size))
    return max(1, min(cached, _MOST_VALUES // tape.size))
