"""What a kernel asks of the tensor cores. Each family has its own instructions for it."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Protocol

import jax

from maskattn.pallas.parts.shared_memory import SmemTile

type OperandA = SmemTile | tuple[jax.Array, ...]  # In registers, it is a tuple of its parts.


class Accumulator(Protocol):
    """A float32 matrix in registers, to which products are added."""

    def add(self, a: OperandA, b: SmemTile) -> None:
        """Starts to add `a @ b`. Both stay in use until this accumulator has been `read`."""

    def read(self) -> jax.Array:
        """The sum. Products that were started after this one's last may still be running."""


class Matmul(abc.ABC):
    @abc.abstractmethod
    def scope[T](self, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
        """Calls `body` with an `Accumulator` for each start: an array, or the shape of zeros."""

    @abc.abstractmethod
    def fence_smem(self) -> None:
        """Lets products see what this warpgroup has written to shared memory."""

    def __call__(self, a: OperandA, b: SmemTile, onto: jax.Array | None = None) -> jax.Array:
        """`a @ b`, added to `onto`, and waited for."""

        def body(accumulator: Accumulator) -> jax.Array:
            accumulator.add(a, b)
            return accumulator.read()

        rows = (a if isinstance(a, SmemTile) else a[0]).shape[0]
        return self.scope(body, (rows, b.shape[1]) if onto is None else onto)


def limb_partners[T](left: list[T], right: int) -> list[T]:
    """The parts of a left factor that meet part `right` of the other. Two low parts do not."""
    return left[: 2 - right]
