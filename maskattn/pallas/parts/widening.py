"""Converts an FP8 or int8 tile in SMEM to a 16-bit matmul operand in SMEM.

A thread loads eight entries at a time, converts them in registers, and stores 16 bytes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn.pallas.parts.shared_memory import SmemTile

_VECTOR, _LANES, _WARPS = 8, 32, 4
_AT_ONCE = 128  # Features. Fewer would cost barriers, and more would cost registers.
_BIAS = np.float32(1.5 * 2**23)  # Adding a small integer to its bits adds that to its value.


def widen(source: SmemTile, target: SmemTile) -> None:
    width, features = source.buffer.width, source.size[1]
    rows = _LANES * _VECTOR // width  # The whole rows that a warp reads at once.
    tiling = plgpu.Tiling(((_WARPS * rows, width), (rows, width), (_VECTOR,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)
    for first in range(0, features, _AT_ONCE):
        piece, out = (x.cut(1, first, min(_AT_ONCE, features - first)) for x in (source, target))
        x = piece.load(layout, optimized=False)
        mosaic.store_uncoalesced(out.ref(), _convert(x, out.buffer.dtype))


def _convert(x: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if x.dtype == jnp.int8:  # Two additions, since the conversion instruction is slow.
        bits = x.astype(jnp.int32) + _BIAS.view(np.int32)
        return (lax.bitcast_convert_type(bits, jnp.float32) - _BIAS).astype(dtype)
    # The hardware converts float8 to float16 only.
    return x.astype(dtype if dtype == jnp.float16 else jnp.float32).astype(dtype)
