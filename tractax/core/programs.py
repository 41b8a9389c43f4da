"""Asking a traced function what depends on what."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import DropVar, Jaxpr, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

_STEPS = ("floor", "ceil", "round", "sign", "stop_gradient")
_FREE = ("broadcast_in_dim", "iota")
"""Steps that cost nothing where they are used, and memory anywhere else."""


def is_affine(function: Callable[[Any], Array], argument: Any) -> bool:
    """Whether a scalar function has no jumps, and a gradient that does not read the argument."""
    count = len(jax.tree.leaves(argument))
    slope, whole = (jax.make_jaxpr(f)(argument).jaxpr for f in (jax.grad(function), function))
    used = dce_jaxpr(slope, [True] * len(slope.outvars))[1]
    return not any(used[-count:]) and not _jumps(whole, whole.invars[-count:])


def _jumps(jaxpr: Any, inputs: Sequence[Var]) -> bool:
    """Whether any step without a derivative depends on these inputs."""
    varying = set(inputs)
    for step in jaxpr.eqns:
        if not any(moved := [isinstance(x, Var) and x in varying for x in step.invars]):
            continue
        varying.update(step.outvars)
        inner = list(jaxprs_in_params(step.params))
        for part in inner:  # whose inputs are the last of the step's
            if _jumps(
                part, [x for x, on in zip(part.invars[::-1], moved[::-1], strict=False) if on]
            ):
                return True
        is_whole = any(not jnp.issubdtype(x.aval.dtype, jnp.floating) for x in step.outvars)
        if not inner and (is_whole or step.primitive.name in _STEPS):
            return True
    return False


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
