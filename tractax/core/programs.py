"""Asking a traced function what depends on what."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import DropVar, Jaxpr, Var
from jax.interpreters.partial_eval import dce_jaxpr

_FREE = ("broadcast_in_dim", "iota")
"""Steps that cost nothing where they are used, and memory anywhere else."""


def is_constant(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether the result is computed without reading the argument."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return not any(used[len(used) - len(jax.tree.leaves(argument)) :])


def _without_repeats(jaxpr: Jaxpr) -> tuple[list, list]:
    """Its steps and outputs. XLA cannot see that two values are equal once they enter a loop."""
    first: dict[Any, list] = {}
    same: dict[Var, Var] = {}
    steps = []

    def renamed(atoms: Any) -> list:
        return [same.get(x, x) if isinstance(x, Var) else x for x in atoms]

    for step in jaxpr.eqns:
        inputs = renamed(step.invars)
        atoms = (x if isinstance(x, Var) else (x.aval, np.asarray(x.val).tobytes()) for x in inputs)
        key = step.primitive, *step.params.items(), *atoms
        if key in first and not step.effects:
            same.update(zip(step.outvars, first[key], strict=True))
        else:
            steps.append(step.replace(invars=inputs))
            if not any(isinstance(x, DropVar) for x in step.outvars):
                first[key] = step.outvars
    return steps, renamed(jaxpr.outvars)


def hoisted(function: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """The same function, with all that does not depend on its arguments computed now.

    XLA leaves such work inside a loop, so this goes round a loop's body.
    """
    flat, tree = jax.tree.flatten(like)
    traced, shapes = jax.make_jaxpr(lambda *x: function(*tree.unflatten(x)), return_shape=True)(
        *flat
    )
    jaxpr = traced.jaxpr
    steps, outputs = _without_repeats(jaxpr)
    arguments = jaxpr.invars[len(jaxpr.invars) - len(flat) :]
    inside, before, after = set(arguments), [], []
    varying = set(arguments)
    for step in steps:
        varies = any(isinstance(x, Var) and x in varying for x in step.invars)
        if varies:
            varying.update(step.outvars)
        else:
            before.append(step)
        if varies or step.primitive.name in _FREE:
            inside.update(step.outvars)
            after.append(step)
    read = [x for step in after for x in step.invars] + outputs
    shared = list(dict.fromkeys(x for x in read if isinstance(x, Var) and x not in inside))

    def part(inputs: list, steps: list, outputs: list) -> Any:
        info = jaxpr.debug_info.with_unknown_names()
        return Jaxpr([], inputs, outputs, steps, jaxpr.effects, info)

    values = eval_jaxpr(part(list(jaxpr.constvars), before, shared), [], *traced.consts)
    rest, results = (
        part([*shared, *arguments], after, outputs),
        jax.tree.structure(shapes),
    )
    return lambda *x: results.unflatten(eval_jaxpr(rest, [], *values, *jax.tree.leaves(x)))
