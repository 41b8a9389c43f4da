"""Other libraries, filled from the same tables, each as a function of one row of states."""

import time
from collections.abc import Callable, Iterator

import numpy as np

import tractax as tx

Tables = list[tuple[list[int], np.ndarray]]
"""For each variable, the positions of `(*parents, variable)` and its float64 probabilities."""

COST_DIGITS = 6
"""toulbar2 works in fixed point; these are the decimal places of a log probability."""


def tables_of(net: tx.BayesNet) -> Tables:
    def table(factor: int) -> np.ndarray:
        weights = exponentials[net.structure.parameters(factor)]
        return weights / weights.sum(axis=-1, keepdims=True)

    exponentials = np.append(np.exp(np.asarray(net.parameters, np.float64)), 0)
    return [(list(net.structure.scope(v)), table(v)) for v in range(len(net.variables))]


def _observed(row: np.ndarray) -> Iterator[tuple[int, int]]:
    return ((variable, state) for variable, state in enumerate(row.tolist()) if state >= 0)


def pyagrum_network(tables: Tables) -> object:
    import pyagrum as gum

    net = gum.BayesNet()
    for variable, (_, table) in enumerate(tables):
        net.add(gum.RangeVariable(str(variable), "", 0, table.shape[-1] - 1))
    net.beginTopologyTransformation()
    for *parents, child in (scope for scope, _ in tables):
        for parent in reversed(parents):  # its first axis varies fastest
            net.addArc(parent, child)
    net.endTopologyTransformation()
    for variable, (_, table) in enumerate(tables):
        net.cpt(variable).fillWith(table.ravel().tolist())
    return net


def pyagrum(tables: Tables) -> Callable[[np.ndarray], np.ndarray]:
    """All marginals from one Shafer-Shenoy engine, which is quicker here than lazy propagation."""
    import pyagrum as gum

    engine = gum.ShaferShenoyInference(net := pyagrum_network(tables))

    def marginals(row: np.ndarray, net: object = net) -> np.ndarray:  # the engine borrows the net
        engine.setEvidence(dict(_observed(row)))
        engine.makeInference()
        return np.concatenate([engine.posterior(v).toarray() for v in range(len(tables))])

    return marginals


def compiled_knowledge(tables: Tables) -> tuple[float, Callable[[np.ndarray], np.ndarray]]:
    """The seconds that it takes to compile a circuit, and all marginals from that."""
    from ck.pgm import PGM
    from ck.pgm_circuit.marginals_program import MarginalsProgram
    from ck.pgm_compiler import DEFAULT_PGM_COMPILER, NamedPGMCompiler

    model = PGM()
    variables = [model.new_rv(str(v), table.shape[-1]) for v, (_, table) in enumerate(tables)]
    for (*parents, child), table in tables:
        factor = model.new_factor(*(variables[v] for v in (child, *parents)))
        factor.set_dense().set_flat(*np.moveaxis(table, -1, 0).ravel().tolist())
    # In release 4.2.7 the default compiler turns some networks, alarm among them, into zero.
    for compiler in (
        DEFAULT_PGM_COMPILER,
        NamedPGMCompiler.FE_MIN_FILL,
        NamedPGMCompiler.VE_MIN_FILL,
    ):
        start = time.perf_counter()
        if abs((program := MarginalsProgram(compiler(model))).z - 1) < 1e-6:
            break

    def marginals(row: np.ndarray) -> np.ndarray:
        # Its buffer of results, which is quicker than asking for each variable.
        results = program.compute_conditioned(*(variables[v][s] for v, s in _observed(row)))
        return results[:-1].copy()

    return time.perf_counter() - start, marginals


def toulbar2(tables: Tables, incremental: bool) -> Callable[[np.ndarray], float]:
    """The log weight of the most probable state, by assigning within one solver or in a new one."""
    import pytoulbar2

    top = 100_000
    with np.errstate(divide="ignore"):
        costs = [np.minimum(-np.log(table), top).ravel().tolist() for _, table in tables]

    def solver() -> pytoulbar2.CFN:
        problem = pytoulbar2.CFN(top, resolution=COST_DIGITS)
        for variable, (_, table) in enumerate(tables):
            problem.AddVariable(f"v{variable}", range(table.shape[-1]))
        for (scope, _), table in zip(tables, costs, strict=True):
            problem.AddFunction(scope, table)
        return problem

    def afresh(row: np.ndarray) -> float:
        problem = solver()
        for variable, state in _observed(row):
            problem.Assign(variable, state)
        return -problem.Solve()[1]

    if not incremental:
        return afresh
    problem = solver()
    problem.NoPreprocessing()  # which would remove the variables that rows assign
    bound = problem.SolveFirst()

    def within(row: np.ndarray) -> float:
        depth = problem.Depth()
        problem.Store()
        problem.SetUB(bound)
        problem.MultipleAssign(*map(list, zip(*_observed(row), strict=True)))
        cost = problem.SolveNext()[1]
        problem.Restore(depth)
        return -cost

    return within
