"""Steps of an inference engine over a pool of pages, and what they should give."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from maskattn import masks
from tests import oracle


@dataclasses.dataclass(frozen=True)
class Step:
    """Sequence `b` has `lengths[b]` tokens, of which `counts[b]` are new.

    With no `counts` the step is not ragged, and has one token a sequence. Spare rows and unused
    slots hold NaN, and unused entries of the table are out of range.
    """

    lengths: tuple[int, ...] = (300, 45, 0, 37, 9)
    counts: tuple[int, ...] | None = (1, 40, 0, 3, 0)
    spare: tuple[int, int] = 0, 5  # Rows before the first sequence's, and after the last's.
    heads: tuple[int, int] = 4, 1
    head_size: int = 64
    latent: int | None = None
    page_size: int = 16
    dtype: str = "bfloat16"
    features: bool = False  # A window for each sequence, a bias, sinks and ALiBi.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def rows(self):
        """`[B, T]`: each sequence's rows of the step, then -1."""
        counts = np.array(self.counts or (1,) * len(self.lengths))
        starts = self.spare[0] * bool(self.counts) + np.cumsum(counts) - counts
        own = np.arange(max(counts.max(), 1))
        return np.where(own < counts[:, None], starts[:, None] + own, -1)

    def build(self):
        """The arguments of `paged_attention`, and the same call over a padded batch."""
        rng, (heads, key_heads), size = np.random.default_rng(0), self.heads, self.page_size
        normal = lambda *shape: rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype))
        lengths, rows, real = np.array(self.lengths), self.rows, self.rows >= 0
        batch, entries = len(lengths), max(lengths) // size + 1
        tokens, j = real.sum() + sum(self.spare) * bool(self.counts), np.arange(entries * size)
        offset = lengths - real.sum(1)
        i = (offset[:, None] + np.arange(rows.shape[1]))[..., None]
        allowed = real[..., None] & (j <= i)

        def ragged(x):
            whole = np.full((tokens, *x.shape[2:]), np.nan, x.dtype)
            whole[rows[real]] = x[real]
            return whole

        dense = dict(query=normal(*rows.shape, heads, self.head_size))
        arguments = dict(query=dense["query"], lengths=lengths)
        if self.counts:
            starts = np.cumsum([self.spare[0], *self.counts])
            arguments |= dict(query=ragged(dense["query"]), query_starts=starts)
        if self.features:
            left, bias = rng.integers(20, 200, batch), normal(*rows.shape, heads, len(j))
            allowed &= j >= i - left[:, None, None]
            extra = dict(sinks=normal(heads), alibi_slopes=np.abs(normal(heads)) / 64)
            dense |= extra | dict(bias=bias.swapaxes(1, 2))
            arguments |= extra | dict(mask=masks.window(left=left, right=None))
            arguments["bias"] = ragged(bias).swapaxes(0, 1) if self.counts else dense["bias"]

        table = rng.permutation(batch * entries).reshape(batch, entries)
        for name in "key", "value":
            x = dense[name] = normal(batch, len(j), key_heads, self.head_size)
            x = np.where(allowed.any(1)[..., None, None], x, np.array(np.nan, x.dtype))
            arguments[f"{name}_pages"] = x.reshape(-1, size, *x.shape[2:])[np.argsort(table, None)]
        if self.latent:
            dense["value"], arguments["value_pages"] = dense["key"][..., : self.latent], None
        arguments["page_table"] = np.where(j[::size] < lengths[:, None], table, -3)
        cotangents = dict(
            output=dense["query"][..., : self.latent], lse=np.zeros((*rows.shape, heads), "float32")
        )
        allowed = np.broadcast_to(allowed[:, None], (batch, heads, *allowed.shape[1:]))
        return arguments, oracle.Inputs(dense, dict(query_offset=offset), {}, cotangents, allowed)

    def attend(self, implementation, arguments):
        return _attend(implementation, self.latent, arguments)

    def check(self, implementation):
        arguments, inputs = self.build()
        self.check_results(self.attend(implementation, arguments), inputs)

    def check_results(self, results, inputs):
        results, expected = (
            jax.device_get(results),
            oracle.expect(inputs, tf32=self.dtype == "float32"),
        )
        if self.counts:  # The last spare row stands in for the padding.
            spare = np.delete(results[0], self.rows[self.rows >= 0], 0)
            np.testing.assert_array_equal(spare.astype(np.float32), 0)
            results = [x[self.rows] for x in results]
        values = {name: expected.values[name] for name in ("output", "lse")}
        expected._replace(values=values).check(dict(zip(values, results)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attend(implementation, latent, arguments):
    return maskattn.paged_attention(
        **arguments, value_head_dim=latent, implementation=implementation, return_residual=True
    )
