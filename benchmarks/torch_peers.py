"""cirkit and KLay on PyTorch. This runs as a program of its own, and imports no JAX.

cirkit pins SciPy, so it may need another environment, whose interpreter `TORCH_PYTHON` names.
"""

import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def seconds(call: Callable[[], Any], budget: float = 1.5) -> float:
    call(), call()
    times: list[float] = []
    while sum(times) < budget or len(times) < 3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(module: Any, rows: torch.Tensor) -> dict[str, Any]:
    def likelihood() -> torch.Tensor:
        with torch.inference_mode():
            return module(rows)

    def gradient() -> None:
        module.zero_grad()
        rows.grad = None
        module(rows).sum().backward()

    values = likelihood().ravel().tolist()
    # The gradient's larger arrays teach the allocator to keep its memory, which speeds up both.
    both = seconds(gradient)
    return {"values": values, "both": both, "forward": seconds(likelihood)}


def cirkit(path: str, way: str) -> dict[str, Any]:
    """The same layers with the same logits, folded and optimised."""
    from cirkit.pipeline import PipelineContext
    from cirkit.symbolic import initializers, layers, parameters
    from cirkit.symbolic.circuit import Circuit
    from cirkit.utils.scope import Scope

    def softmax(logits: np.ndarray) -> Any:
        start = initializers.ConstantTensorInitializer(np.ascontiguousarray(logits.T))
        tensor = parameters.TensorParameter(*logits.T.shape, initializer=start)
        return parameters.Parameter.from_unary(parameters.SoftmaxParameter(tensor.shape), tensor)

    given, made, inputs = dict(np.load(path)), {}, {}
    _, states, width = given["tables"].shape
    for n, (variable, table) in enumerate(zip(given["variables"], given["tables"], strict=True)):
        made[~n] = layers.CategoricalLayer(
            Scope([int(variable)]), width, num_categories=states, probs=softmax(table)
        )
    groups = np.split(given["operands"], given["arities"].cumsum()[:-1])
    for n, (operands, matrix) in enumerate(zip(groups, given["matrices"], strict=True)):
        matrix = matrix[:, :1] if n == len(groups) - 1 else matrix
        below = [made[operand] for operand in operands]
        if len(below) > 1:
            inputs[product := layers.HadamardLayer(width, len(below))] = below
            below = [product]
        made[n] = layers.SumLayer(width, matrix.shape[1], weight=softmax(matrix))
        inputs[made[n]] = below
    circuit = Circuit(list(dict.fromkeys([*made.values(), *inputs])), inputs, [made[n]])
    context = PipelineContext(backend="torch", semiring="lse-sum", fold=True, optimize=True)
    module = context.compile(circuit)
    module = torch.compile(module) if way == "compiled" else module
    return timed(module, torch.from_numpy(given["rows"]).long())


def klay(path: str, sdd: str, semiring: str) -> dict[str, Any]:
    import klay

    (circuit := klay.Circuit()).add_sdd_from_file(sdd)
    weights = torch.from_numpy(np.load(path)["weights"])
    weights = (weights.log() if semiring == "log" else weights).requires_grad_()
    return timed(circuit.to_torch_module(semiring, compile=False), weights)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({"cirkit": cirkit, "klay": klay}[sys.argv[1]](*sys.argv[2:])))
