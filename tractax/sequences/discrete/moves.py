"""What carries a message from one step to the next. Each leaf has an axis of time, or of one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from tractax.core.arrays import take
from tractax.sequences.discrete.semirings import Semiring


class Dense(NamedTuple):
    """A weight from each state to each."""

    matrix: Float[Any, "#steps K K #sequences"]

    def forward(self, ring: Semiring, message: Any) -> Any:
        return ring.dot(self.matrix, message)

    def reversed(self) -> Dense:
        """Whose `forward` goes backward."""
        return Dense(jax.tree.map(lambda x: x.swapaxes(-3, -2), self.matrix))

    def into(self, state: Int[Array, " sequences"]) -> Float[Array, "K sequences"]:
        """The logarithms from each state to these."""
        if self.matrix.shape[-1] == 1:
            return take(self.matrix[..., 0].T, state).T
        return jnp.take_along_axis(self.matrix, state[None, None], 1, mode="clip")[:, 0]


class Dwelling(NamedTuple):
    """A state is a regime and how many more steps it will last. A step costs `K² + K D`."""

    matrix: Float[Any, "#steps K K #sequences"]
    durations: Float[Any, "1 K D #sequences"]

    def forward(self, ring: Semiring, message: Any) -> Any:
        held = _by_regime(self, message)
        entering = ring.dot(self.matrix, jax.tree.map(lambda x: x[:, 0], held))
        fresh = ring.times(self.durations, jax.tree.map(lambda x: x[:, None], entering))
        never = ring.of_logs(jnp.full_like(jax.tree.leaves(held)[0][:, :1], -jnp.inf))
        older = jax.tree.map(lambda x, end: jnp.concatenate([x[:, 1:], end], 1), held, never)
        return _flat(ring.over(jax.tree.map(lambda *both: jnp.stack(both), fresh, older)))

    def reversed(self) -> _Undwelling:
        return _Undwelling(Dense(self.matrix).reversed().matrix, self.durations)

    def into(self, state: Int[Array, " sequences"]) -> Float[Array, "KD sequences"]:
        count, longest = self.durations.shape[:2]
        durations = self.durations.reshape(count * longest, -1)
        fresh = Dense(self.matrix).into(state // longest)[:, None]
        fresh += jnp.take_along_axis(durations, state[None], 0, mode="clip")[None]
        places = np.arange(count * longest, dtype=np.int32).reshape(count, longest, 1)
        older = jnp.where(places == state[None, None] + 1, 0, -jnp.inf)
        return _flat(jnp.where(places % longest == 0, fresh, older))


class _Undwelling(NamedTuple):
    matrix: Any
    durations: Any

    def forward(self, ring: Semiring, message: Any) -> Any:
        held = _by_regime(self, message)
        fresh = jax.tree.map(lambda x: x.swapaxes(0, 1), ring.times(self.durations, held))
        ending = ring.dot(self.matrix, ring.over(fresh))
        joined = jax.tree.map(
            lambda x, y: jnp.concatenate([x[:, None], y[:, :-1]], 1), ending, held
        )
        return _flat(joined)


Moves = Dense | Dwelling


def _by_regime(moves: Any, message: Any) -> Any:
    shape = jax.tree.leaves(moves.durations)[0].shape[:2]
    return jax.tree.map(lambda x: x.reshape(*shape, x.shape[-1]), message)


def _flat(message: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), message)
