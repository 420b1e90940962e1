"""`Stats`: what `return_stats=True` gives beside the output."""

from typing import NamedTuple

import jax


class Stats(NamedTuple):
    """Statistics of each row's scores, from the same pass as the output.

    Both are `[..., T, N]`, in float32 (float64 for float64 inputs), and NaN in a sequence with a
    bad traced value. Dropout changes neither.

    Attributes:
      lse: The natural log-sum-exp, with any sink in it, as `return_residual=True` gives it. It is
        differentiable.
      max_logit: The largest visible score, after the scale, soft cap, bias, ALiBi and `score`, and
        without the sink. It is `-inf` in a fully masked row, and has no gradient.
    """

    lse: jax.Array
    max_logit: jax.Array
