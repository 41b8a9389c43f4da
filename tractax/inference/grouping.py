"""Answering a large concrete batch in groups, by the heavy variables that its rows observe.

Observing a variable of the largest cliques divides their cost by its number of states. It need not
be observed in every row: the rows that do observe it get a circuit of their own.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from tractax.circuits.circuit import Circuit
from tractax.circuits.compile import MAX_BYTES, plan_for
from tractax.circuits.compiler.cost import shares_if_observed
from tractax.circuits.compiler.search import best_tree
from tractax.circuits.compiler.tensors import Request
from tractax.core.arrays import Indices, is_traced
from tractax.core.evidence import Evidence
from tractax.core.tiling import VECTOR_ROWS
from tractax.graphs.model import GraphicalModel
from tractax.graphs.structure import Structure
from tractax.inference import lowering

_CHUNKS = 48
"""A batch runs in about this many equal chunks, so that each circuit is compiled for one shape."""


def answered[Answer](
    query: Callable[[Circuit, Evidence], Answer],
    model: lowering.Model,
    evidence: Evidence,
    asked: tuple[int, ...] | None = None,
    maximised: tuple[int, ...] | None = None,
) -> Answer:
    """`query` on the circuit, or circuits, that answer these rows soonest. See `circuit_for`."""
    circuit = lowering.circuit_for(model, evidence, asked=asked, maximised=maximised)
    count = int(np.prod(evidence.shape))
    if (
        not isinstance(model, GraphicalModel)
        or circuit.plan.term_count * count < lowering.WORTH_A_PLAN
        or not _is_in_one_place((model, evidence))
    ):
        return query(circuit, evidence)
    rows = jax.tree.map(lambda array: np.asarray(array).reshape(count, -1), evidence)
    request = lowering.request_of(circuit, maximised)
    groups = list(_groups(model.structure, request, rows.states >= 0, np.arange(count)))
    if len(groups) == 1:
        return query(circuit, evidence)

    size = -(-count // (_CHUNKS * VECTOR_ROWS)) * VECTOR_ROWS
    answers, place = [], np.empty(count, np.int32)
    for request, members in groups:
        own = Circuit(model, plan_for(model.structure, request, MAX_BYTES), circuit.query)
        for chunk in np.split(members, range(size, len(members), size)):
            place[chunk] = len(answers) * size + np.arange(len(chunk))
            answers.append(query(own, rows[np.resize(chunk, size)]))
    place = place.reshape(evidence.shape)
    return jax.tree.map(lambda *xs: jnp.concatenate(xs)[place] if xs[0].ndim else xs[0], *answers)


def _is_in_one_place(tree: object) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return not is_traced(arrays) and all(array.sharding.num_devices == 1 for array in arrays)


def _groups(
    structure: Structure, request: Request, seen: Bool[np.ndarray, "rows V"], rows: Indices
) -> Iterator[tuple[Request, Indices]]:
    """Split off the rows that observe the best variable, for as long as that repays a plan."""
    saved_by_row = _terms_saved(structure, request)
    while (saved := saved_by_row * seen[rows].sum(axis=0)).max() > lowering.WORTH_A_PLAN:
        variable = int(saved.argmax())
        narrower = dataclasses.replace(request, observed=request.observed | {variable})
        yield from _groups(structure, narrower, seen, rows[seen[rows, variable]])
        rows = rows[~seen[rows, variable]]
    if len(rows):
        yield request, rows


@lru_cache(maxsize=256)
def _terms_saved(structure: Structure, request: Request) -> Float[np.ndarray, " V"]:
    """For each variable, about how many terms a row saves by observing it as well."""
    plan, tree = plan_for(structure, request, MAX_BYTES), best_tree(structure, request)
    assert tree is not None  # it has a plan
    return np.where(plan.required, 0, plan.term_count * (1 - shares_if_observed(tree)))
