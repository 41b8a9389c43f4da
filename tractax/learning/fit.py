"""The verb that fits a model to data."""

from collections.abc import Iterable
from typing import Any, TypeVar

from jaxtyping import PRNGKeyArray

from tractax.core.errors import QueryError
from tractax.core.results import Fit
from tractax.expfam import fitting
from tractax.expfam.family import Family

Model = TypeVar("Model", bound=Family)


def fit(
    model: Model,
    data: Any,
    *,
    key: PRNGKeyArray | None = None,
    method: None = None,
    valid: Any = None,
    fixed: str | Iterable[str] = (),
    weights: Any = None,
) -> Fit[Model]:
    """The parameters that maximise the sum of `weights * tx.log_prob(model, data)`.

    It takes a few passes over the data, and is differentiable in the data and the weights.

    Args:
        model: A family. It gives the shapes and the known parameters, and a member of its batch
            whose rows have no weight is returned as it is.
        data: An array, a column or a table. It broadcasts as for `tx.log_prob`, and the axes that
            the model's batch lacks are rows. NaN is a gap.
        key: For fits that draw random numbers. That of a family does not.
        method: A family has one, so this must be `None`.
        valid: Rows on which to stop early. A family has no steps to stop.
        fixed: Names of parameters that keep their values. The others are then found by Newton's
            method, with a pass over the data for each of their entries at each step.
        weights: How many times each row counts. Their axes match the first axes of the log
            probabilities: `[N]`, or `[N, K]` for a batch of `K`.

    Raises:
        EvidenceError: For a value outside the support.
        ModelError: If there is no maximum. Under `jit`, both make `converged` false instead.
    """
    if not isinstance(model, Family):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise QueryError(f"tx.fit takes a member of a family, such as Normal(0, 1), not {given}")
    if method is not None:
        raise QueryError("a family is fitted by matching its moments, and takes no method=")
    return fitting.fit(model, data, weights, fixed)
