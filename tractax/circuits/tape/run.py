"""The loop that runs a tape, written once for every semiring.

Its shape is what XLA's CPU backend needs in order to read the operands of a step straight from the
buffer, in vector instructions. Each departure below cost a factor of three or more:

- A gather must have one user, or it is copied out first. So each look at the terms gathers anew, in
  a `switch` of its own, where XLA cannot merge it with the other.
- The reads must not be fused with the write. The `switch` also keeps those apart.
- The tape must not look constant, or it is compiled into every branch.

An accelerator has no branches: it selects among the kinds of step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from tractax.circuits.tape.format import ZERO, Kind, Tape
from tractax.core.arrays import entry, take
from tractax.core.devices import wants_wide_steps
from tractax.core.semirings import Element, Semiring, select

_put = partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


def read(nodes: Element, addresses: Int[ArrayLike, "..."]) -> Element:
    """The nodes at some addresses, for every row."""
    return jax.tree.map(lambda array: take(array, addresses), nodes)


def on_device(tape: Tape) -> Tape:
    """The tape with its steps as arrays that XLA stores once and does not look into."""
    fields = ("kind_of", "pages", "patterns", "pattern_of", "bases")
    return tape._replace(**lax.optimization_barrier({name: getattr(tape, name) for name in fields}))


def with_constants(semiring: Semiring, inputs: Element, size: int | None = None) -> Element:
    """Zero, one and then `inputs`; with `size`, at the start of a buffer of so many addresses."""

    def placed(array: Array, zero: Any, one: Any) -> Array:
        constants = jnp.asarray([[zero], [one]], array.dtype)
        head = jnp.concatenate([jnp.broadcast_to(constants, (2, array.shape[1])), array])
        if size is None:
            return head
        # The rest is written before it is read. Filling it with a constant would make XLA keep a
        # second buffer to copy from, and a known start would make it a pad, which tests each index.
        unset = jnp.broadcast_to(head[-1, -1], (size, head.shape[1]))
        return _put(unset, head, lax.optimization_barrier(0))

    return jax.tree.map(placed, inputs, semiring.zero, semiring.one)


def run(
    tape: Tape,
    semirings: tuple[Semiring, Semiring],
    buffer: Element,
    weights: Element,
    worthwhile: Callable[[Element], Bool[Array, ""]] | None = None,
) -> Element:
    """Fill the buffer `[addresses, rows]`.

    Args:
        tape: The steps, `on_device`.
        semirings: The semiring of the steps that sum, and of those that maximise.
        buffer: The leaves, `with_constants`.
        weights: Likewise; they have a column for each row, or one that all rows share.
        worthwhile: Whether to run the downward pass, given the buffer after the upward one.
    """

    def advance(step: Array, buffer: Element) -> Element:
        addresses = (
            take(tape.patterns, entry(tape.pattern_of, step)) + entry(tape.bases, step)[..., None]
        )

        look_at = _selected if wants_wide_steps() else _switched
        by_kind = partial(
            look_at, tape, semirings, buffer, weights, entry(tape.kind_of, step), addresses
        )
        survey = (
            by_kind(lambda semiring, pairs: semiring.survey(pairs))
            if semirings[0].surveys
            else None
        )
        sums = by_kind(lambda semiring, pairs: semiring.dot(pairs, survey))
        start = entry(tape.pages, step) * tape.page_size
        return jax.tree.map(
            lambda old, new: _put(old, new, start), buffer, semirings[0].settle(sums, survey)
        )

    steps = len(tape.pages)
    if worthwhile is None or tape.upward == steps or wants_wide_steps():
        return lax.fori_loop(0, steps, advance, buffer)

    def half(number: Array, buffer: Element) -> Element:
        """Both passes go through one loop, so that its steps are compiled once."""
        end = jnp.where((number > 0) & worthwhile(buffer), steps, tape.upward)
        return lax.fori_loop(number * tape.upward, end, advance, buffer)

    return lax.fori_loop(0, 2, half, buffer)


def _switched(
    tape: Tape,
    semirings: tuple[Semiring, Semiring],
    buffer: Element,
    weights: Element,
    kind: Int[Array, ""],
    addresses: Int[Array, "2 fan_in page"],
    look: Callable[[Semiring, Sequence], Element],
) -> Element:
    """`look` at a step's pairs of operands, in the branch for its kind."""

    def branch(own: Kind) -> Element:
        left, right = addresses[:, : own.fan_in]
        if own.weighted:
            factors = read(weights, right)
            others = [jax.tree.map(lambda w, k=k: w[k], factors) for k in range(own.fan_in)]
        else:
            others = [read(buffer, b) for b in right]
        pairs = [(read(buffer, a), other) for a, other in zip(left, others, strict=True)]
        return look(semirings[own.maximises], pairs)

    branches: list[Callable[[], Element]] = [partial(branch, own) for own in tape.kinds]
    if len(branches) == 1:  # XLA removes a switch that has no choice
        branches.append(lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(branches[0])))
    return lax.switch(kind, branches)


def _selected(
    tape: Tape,
    semirings: tuple[Semiring, Semiring],
    buffer: Element,
    weights: Element,
    kind: Int[Array, ""],
    addresses: Int[Array, "2 fan_in page"],
    look: Callable[[Semiring, Sequence], Element],
) -> Element:
    """The same, with no branch. What a step does not use, it reads from `ZERO`."""
    _, weighted, maximises = entry(np.array(tape.kinds, np.int32), kind) > 0
    pairs = []
    for left, right in zip(*addresses, strict=True):
        node = read(buffer, jnp.where(weighted, ZERO, right))
        weight = read(weights, jnp.where(weighted, right, ZERO))
        pairs.append((read(buffer, left), select(weighted, weight, node)))
    looks = [look(semirings[way], pairs) for way in sorted({own.maximises for own in tape.kinds})]
    return select(maximises, looks[-1], looks[0])
