"""Float32 on tensor cores: each operand is the sum of a high and a low bfloat16 *limb*.

`a @ b` is then `high @ high + high @ low + low @ high`, which is good to 14 bits where TF32 has 10.
bfloat16 has float32's exponents, so nothing is scaled, and no entry affects another's rounding.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

DTYPE = jnp.dtype(jnp.bfloat16)
_HIGH_BITS = np.uint32(0xFFFF0000)

type Limbs = tuple[jax.Array, ...]


def count(dtype: DTypeLike) -> int:
    return 2 if dtype == jnp.float32 else 1


def of(x: jax.Array, dtype: DTypeLike) -> Limbs:
    """`x` as an operand of a matmul in `dtype`. A 16-bit operand is its own single limb."""
    if count(dtype) == 1:
        return (x.astype(dtype),)
    # A cast would round the largest numbers to infinity, and XLA may drop a cast and its inverse.
    bits = lax.bitcast_convert_type(x, jnp.uint32) & _HIGH_BITS
    high = lax.bitcast_convert_type(bits, jnp.float32)
    return high.astype(DTYPE), (x - high).astype(DTYPE)
