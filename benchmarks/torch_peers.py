"""cirkit, PyJuice and KLay on PyTorch. This runs as a program of its own, and imports no JAX.

cirkit pins SciPy, so it may need another environment, whose interpreter `PEER_PYTHON` names.
"""

import contextlib
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def seconds(start_call: Callable[[], Any], budget: float = 1.5) -> float:
    def call() -> None:
        start_call()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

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
    module = context.compile(circuit).to(DEVICE)
    module = torch.compile(module) if way == "compiled" else module
    return timed(module, torch.from_numpy(given["rows"]).long().to(DEVICE))


def pyjuice(path: str, way: str) -> dict[str, Any]:
    """The same layers, in CUDA graphs. Its backward pass gives the flows, as our gradient does."""
    import pyjuice as juice

    def softmax(logits: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(logits.T.copy()).softmax(dim=1)

    given, made = dict(np.load(path)), {}
    _, states, width = given["tables"].shape
    for n, (variable, table) in enumerate(zip(given["variables"], given["tables"], strict=True)):
        family = juice.distributions.Categorical(num_cats=states)
        made[~n] = juice.inputs(int(variable), num_node_blocks=1, block_size=width, dist=family)
        made[~n].set_params(softmax(table))
    groups = np.split(given["operands"], given["arities"].cumsum()[:-1])
    for n, (operands, matrix) in enumerate(zip(groups, given["matrices"], strict=True)):
        matrix = matrix[:, :1] if n == len(groups) - 1 else matrix
        product = juice.multiply(*(made[operand] for operand in operands))
        made[n] = juice.summate(product, num_node_blocks=1, block_size=matrix.shape[1])
        made[n].set_params(softmax(matrix))
    module = juice.compile(made[n], verbose=False).to(DEVICE)
    rows = torch.from_numpy(given["rows"]).long().to(DEVICE)
    options = {"record_cudagraph": True, "force_use_fp32": way == "float32"}

    @torch.no_grad()
    def likelihood() -> torch.Tensor:
        return module(rows, **options)

    def flows() -> None:
        likelihood()
        module.backward(rows, allow_modify_flows=True, **options)

    values = likelihood().ravel().tolist()
    return {"values": values, "both": seconds(flows), "forward": seconds(likelihood)}


def klay(path: str, sdd: str, semiring: str) -> dict[str, Any]:
    import klay

    (circuit := klay.Circuit()).add_sdd_from_file(sdd)
    weights = torch.from_numpy(np.load(path)["weights"]).to(DEVICE)
    weights = (weights.log() if semiring == "log" else weights).requires_grad_()
    return timed(circuit.to_torch_module(semiring, compile=False).to(DEVICE), weights)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    peer = {"cirkit": cirkit, "pyjuice": pyjuice, "klay": klay}[sys.argv[2]]
    with contextlib.redirect_stdout(sys.stderr):
        found = peer(sys.argv[1], *sys.argv[3:])
    print(json.dumps(found))
