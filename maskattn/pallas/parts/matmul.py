"""The matmul interface of the shared loops, which `mma` and `wgmma` implement."""

import abc
from collections.abc import Callable
from typing import Protocol

import jax

from maskattn.pallas.parts.limbs import Limbs
from maskattn.pallas.parts.shared_memory import SmemTile

type OperandA = SmemTile | Limbs  # In SMEM or in registers. B is always in SMEM.


class Accumulator(Protocol):
    """A float32 matrix in registers."""

    def add(self, a: OperandA, b: SmemTile) -> None:
        """Issues `+= a @ b`. Both operands stay in use until this accumulator is `read`."""

    def read(self) -> jax.Array:
        """Waits for this accumulator's matmuls, but not for any that were issued after them."""


class Matmul(abc.ABC):
    @abc.abstractmethod
    def scope[T](self, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
        """Calls `body` with an `Accumulator` for each start: an array, or the shape of zeros."""

    @abc.abstractmethod
    def fence_smem(self) -> None:
        """Makes this warpgroup's SMEM writes visible to later matmuls."""

    def __call__(self, a: OperandA, b: SmemTile, onto: jax.Array | None = None) -> jax.Array:
        """Returns `onto + a @ b`, synchronously."""

        def body(accumulator: Accumulator) -> jax.Array:
            accumulator.add(a, b)
            return accumulator.read()

        rows = (a if isinstance(a, SmemTile) else a[0]).shape[0]
        return self.scope(body, (rows, b.shape[1]) if onto is None else onto)


def limb_partners[T](a_limbs: list[T], b_index: int) -> list[T]:
    """The limbs of A that multiply limb `b_index` of B. Low times low is left out."""
    return a_limbs[: 2 - b_index]
