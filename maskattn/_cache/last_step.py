"""The padding of a `KVCache`'s last step, against which `attend` checks its `valid`.

Padding that took a slot shows in `KVCache.valid`. Padding that took none is packed into the int32
`trailing_padding`, because Orbax could not open stored caches if there were another array.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

_MODULUS = 1021  # A prime, so that counts which differ by a power of two are told apart.
MAX_TRAILING = 2**20  # With the modulus and one flag, that fills 31 bits.


class LastStep(NamedTuple):
    """Each array is `[...]`.

    Attributes:
      trailing: The padding after the step's last real token.
      skipped: Whether padding before that token took no slot. Only then are the next two stored.
      has_gaps: Whether skipped padding lay between real tokens, as it can in a rolling cache.
      tokens: The number of real tokens in the step. It is stored modulo `_MODULUS`.
    """

    trailing: jax.Array
    skipped: jax.Array
    has_gaps: jax.Array
    tokens: jax.Array

    def encode(self) -> jax.Array:
        """`trailing`, or if padding was `skipped`, a negative number that holds all fields."""
        gaps = self.has_gaps.astype(jnp.int32)
        packed = (2 * self.trailing + gaps) * _MODULUS + self.tokens % _MODULUS
        return jnp.where(self.skipped, ~packed, self.trailing)

    @classmethod
    def decode(cls, stored: jax.Array) -> Self:
        skipped = stored < 0
        rest, count = jnp.divmod(~stored, _MODULUS)
        return cls(jnp.where(skipped, rest >> 1, stored), skipped, skipped & (rest & 1 == 1), count)

    def has_count(self, count: jax.Array) -> jax.Array:
        return self.skipped & (count % _MODULUS == self.tokens)
