"""What the verbs return."""

from collections.abc import Iterator, KeysView
from functools import partial
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tractax.core.errors import QueryError, UnknownVariable, counted
from tractax.core.evidence import is_known
from tractax.core.frames import frame_of, frame_of_states
from tractax.core.variables import Domain, Name, Variable

Model = TypeVar("Model")

_SHOWN = 12


class _ByName(eqx.Module):
    """A result that reads like a dict from the names of variables."""

    domain: Domain = eqx.field(static=True)

    @property
    def variables(self) -> tuple[Variable, ...]:
        return self.domain.variables

    def keys(self) -> KeysView[str]:
        return self.domain.index_of.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())


class Marginals(_ByName):
    """The distribution of each variable, given each row of evidence. Index it by name.

    Attributes:
        probs: The distributions side by side, in the order of `variables`.
        log_partition: The log of the total weight that agrees with the evidence.
        converged: Always true for an exact answer.
    """

    probs: Float[Array, "*batch states"]
    log_partition: Float[Array, "*batch"]
    converged: Bool[Array, ""]

    def __getitem__(self, name: Name) -> Float[Array, "*batch K"]:
        try:
            index = self.domain.index(name)
        except UnknownVariable as error:
            raise UnknownVariable(f"{error} (with query=, only those are answered)") from None
        start, size = int(self.domain.starts[index]), int(self.domain.cardinalities[index])
        return _columns(self.probs, start, size)

    def to_dict(self) -> dict[str, dict[str, float]]:
        """For one row, each variable's states with their probabilities."""
        probs = iter(_one_row(self.probs))
        return {name: {state: next(probs) for state in states} for name, states in self.variables}

    def to_frame(self, like: Any = "pandas") -> Any:
        """A table with a row for each row of evidence and a column `variable=state` for each state.

        Args:
            like: `"pandas"`, `"polars"` or `"pyarrow"`; or the table of evidence, whose kind and
                index the result then takes.
        """
        names = [f"{name}={state}" for name, states in self.variables for state in states]
        if len(set(names)) < len(names):
            raise QueryError("names that hold '=' would give two columns the same name")
        rows = np.asarray(self.probs).reshape(self.log_partition.size, len(names))
        return frame_of(dict(zip(names, rows.T, strict=True)), like)

    def __repr__(self) -> str:
        if self.probs.ndim > 1 or not is_known(self.probs):
            return _of_batch(self, self.probs)
        lines = [
            f"  {name}: " + _shortened([f"{state} {p:.4g}" for state, p in probs.items()], ", ")
            for name, probs in self.to_dict().items()
        ]
        header = f"Marginals(log_partition={float(self.log_partition):.6g})"
        return "\n".join([header, _shortened(lines, "\n")]).rstrip()


class MostProbable(_ByName):
    """The heaviest joint state, given each row of evidence. Index it by name for a state's index.

    Attributes:
        state: The index of each variable's state, or -1 where it was summed out.
        log_weight: The log weight of that state with the evidence; for a network, its log joint.
        exact: Whether no other state is heavier.
    """

    state: Int[Array, "*batch V"]
    log_weight: Float[Array, "*batch"]
    exact: Bool[Array, ""]

    def __getitem__(self, name: Name) -> Int[Array, "*batch"]:
        return self.state[..., self.domain.index(name)]

    def to_dict(self) -> dict[str, str]:
        """For one row, the name of each variable's state, leaving out those summed out."""
        pairs = zip(self.variables, _one_row(self.state), strict=True)
        return {name: states[index] for (name, states), index in pairs if index >= 0}

    def to_frame(self, like: Any = "pandas") -> Any:
        """A table of state names, null where summed out. See `Marginals.to_frame` for `like`."""
        states = np.asarray(self.state).reshape(-1, len(self.domain))
        return frame_of_states(self.domain, states, like)

    def __repr__(self) -> str:
        if self.state.ndim > 1 or not is_known(self.state):
            return _of_batch(self, self.state)
        states = _shortened([f"{name}={state}" for name, state in self.to_dict().items()], ", ")
        return f"MostProbable({states}; log_weight={float(self.log_weight):.6g})"


class Mode(eqx.Module):
    """The most probable value of a family.

    Attributes:
        state: The value, in the shape of a draw.
        log_weight: Its log probability or density, which is +inf where that has no bound.
        exact: Whether no other value is more probable.
    """

    state: Any
    log_weight: Float[Array, "*batch"]
    exact: Bool[Array, ""]


class Fit(eqx.Module, Generic[Model]):
    """What `tx.fit` returns.

    Attributes:
        model: The fitted model.
        history: The method's objective at each step. A family takes one step, and gives the mean
            log likelihood of a row.
        converged: Whether the stopping rule was met; for a family, for each member of its batch.
            For `BlockGibbs`, whether the log joint has stopped drifting.
        draws: For `BlockGibbs`, each global block's values over the second half of the chain.
    """

    model: Model
    history: Float[Array, "steps *batch"]
    converged: Bool[Array, "*batch"]
    draws: dict[str, Any] | None = None


@partial(jax.jit, static_argnums=2)
def _columns(array: Array, start: int, size: int) -> Array:
    """A slice that is compiled once for each size, and is quicker to call than indexing."""
    return jax.lax.dynamic_slice_in_dim(array, start, size, axis=-1)


def _one_row(array: Array) -> list:
    if array.ndim > 1:
        raise QueryError(f"to_dict is for one row, not {array.shape[:-1]}; use to_frame")
    return array.tolist()


def _of_batch(result: Marginals | MostProbable, array: Array) -> str:
    variables = counted(len(result.domain), "variable")
    return f"{type(result).__name__}(rows={array.shape[:-1]}, {variables})"


def _shortened(items: list[str], separator: str) -> str:
    rest = [f"  ... {len(items) - _SHOWN:,} more"] if len(items) > _SHOWN else []
    return separator.join(items[:_SHOWN] + rest)
