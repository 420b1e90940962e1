"""What attention should give, in NumPy's float64, and how near an implementation must come."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from tests import mask_twins, score_twins

# A log-sum-exp is float32 whatever the inputs are. This leaves it 256 roundings of its scores.
_LSE_TOLERANCE = 2.0**-15
_SPLIT_PRODUCT_ROUNDING = 2.0**-14


@dataclasses.dataclass(frozen=True)
class Inputs:
    """One call, forward and backward.

    Attributes:
      arrays: The arguments that get a gradient.
      data: The other traced arguments.
      options: The static arguments.
      cotangents: Of the `output`, and of the `lse` if the call asks for that.
      allowed: `[..., N, T, S]`: the dense form of all the masking arguments.
    """

    arrays: dict[str, Any]
    data: dict[str, Any]
    options: dict[str, Any]
    cotangents: dict[str, Any]
    allowed: np.ndarray

    def replace(self, **values):
        """Gives entries of `arrays` or `cotangents` new values, in the old shape and dtype."""

        def updated(old):
            new = {
                n: np.broadcast_to(values.pop(n), x.shape) for n, x in old.items() if n in values
            }
            return old | {name: x.astype(old[name].dtype) for name, x in new.items()}

        arrays, cotangents = updated(self.arrays), updated(self.cotangents)
        return dataclasses.replace(self, arrays=arrays, cotangents=cotangents, **values)

    def masked(self, twin):
        allowed = twin.dense(self.allowed.shape, self.data.get("query_offset"))
        return self.replace(data=self.data | {"mask": twin.mask}, allowed=allowed)

    @property
    def hidden_by_bias(self):
        bias = self.arrays.get("bias", np.float32(0))
        return _wide(bias) <= (-32752 if bias.dtype == np.float16 else -(2**24))

    @property
    def visible(self):
        return self.allowed & ~self.hidden_by_bias & ~self.hidden_by_score

    @property
    def twins(self):
        return self.options.get("score", ())

    @property
    def positions(self):
        at = mask_twins.indices(self.allowed.shape, self.data.get("query_offset"))
        return [np.broadcast_to(x, self.allowed.shape).astype(np.int32) for x in (at.i, at.j)]

    @functools.cached_property
    def hidden_by_score(self):
        if not self.twins:
            return np.False_
        return np.asarray(_hidden_by_score(self.twins, self.arrays, *self.positions))

    def unreached(self, pairs):
        """For each array, the entries that belong to none of `pairs`."""
        rows = ~pairs.any(-1).swapaxes(-1, -2)[..., None]
        keys = _by_key_head(pairs.any(-2).swapaxes(-1, -2)[..., None], self.arrays["key"]) == 0
        found = dict(output=rows, query=rows, key=keys, value=keys)
        if "bias" in self.arrays:
            found["bias"] = _sum_to(pairs, self.arrays["bias"].shape) == 0
        if self.twins:
            counts = _to_arrays(self.twins, self.arrays, pairs, *self.positions)
            found |= {name: np.asarray(x) == 0 for name, x in counts.items()}
        return found

    def poisoned(self):
        """The same call, with NaN and infinities wherever the contract says they change nothing."""
        rows = self.unreached(self.visible)["query"]
        harmless = self.unreached(self.allowed) | dict(query=rows, output=rows)
        if "sinks" not in self.arrays:
            harmless["lse"] = rows[..., 0]
        given, rng = self.arrays | self.cotangents, np.random.default_rng(0)
        poison = lambda x: rng.choice([np.nan, np.inf, -np.inf], x.shape)
        return self.replace(
            **{n: np.where(harmless[n], poison(x), x) for n, x in given.items() if n in harmless}
        )


def attend(implementation, options, arrays, data, *, residual=True):
    """The call under test. Its results are named as `Inputs.cotangents` are."""
    options = dict(options)
    if twins := options.get("score"):
        options["score"] = tuple(twin.score(arrays) for twin in twins)
        arrays = {n: x for n, x in arrays.items() if not any(n in twin.names for twin in twins)}
    results = maskattn.dot_product_attention(
        **arrays,
        **data,
        **options,
        implementation=implementation,
        return_residual=residual,
        # A GPU's default would round float32 to TF32, as only the kernels may.
        precision=None if isinstance(implementation, maskattn.Pallas) else "highest",
    )
    return dict(zip(("output", "lse"), results)) if residual else dict(output=results)


def with_gradients(fn, arrays, cotangents):
    """The results of `fn(arrays)`, and each array's gradient under that array's name."""
    results, backward = jax.vjp(fn, arrays)
    return results | backward(cotangents)[0]


def both_passes(implementation, options, arrays, data, cotangents):
    fn = functools.partial(attend, implementation, options, data=data, residual="lse" in cotangents)
    return with_gradients(fn, arrays, cotangents)


_optimised = jax.jit(both_passes, static_argnums=(0, 1))
# Around an interpreted kernel, XLA's own code takes far longer to optimise than to run.
_unoptimised = jax.jit(
    both_passes, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0}
)


def run(implementation, inputs):
    """Both passes under `jit`. Inputs that differ only in their values share one program."""
    options = tuple(inputs.options.items())
    fn = _unoptimised if getattr(implementation, "interpret", False) else _optimised
    results = fn(implementation, options, inputs.arrays, inputs.data, inputs.cotangents)
    return jax.device_get(results)


def dropout_pattern(implementation, shape, dtype, **dropout):
    """Which of `[..., N, T, S]` survive, read off uniform attention over one-hot values."""
    *batch_shape, heads, queries, keys = shape
    query = np.zeros((*batch_shape, queries, heads, 16), dtype)
    key = np.zeros((*batch_shape, keys, 1, 16), dtype)
    value = np.broadcast_to(np.eye(keys, dtype=dtype)[:, None], (*key.shape[:-1], keys))
    fn = functools.partial(maskattn.dot_product_attention, implementation=implementation, **dropout)
    return np.asarray(jax.jit(fn)(query, key, value)).swapaxes(-2, -3) != 0


class Expected(NamedTuple):
    """Each field has an entry for each result of `both_passes`."""

    values: dict[str, np.ndarray]
    tolerances: dict[str, float]
    types: dict[str, jax.ShapeDtypeStruct]
    zeros: dict[str, np.ndarray]

    def check(self, results, note=""):
        np.testing.assert_equal(sorted(results), sorted(self.values))
        for name, wanted in self.values.items():
            got, message = np.asarray(results[name]), f"{name} is wrong. {note}"
            np.testing.assert_equal(jax.ShapeDtypeStruct(got.shape, got.dtype), self.types[name])
            # This demands infinities where `wanted` has them, and nowhere else.
            np.testing.assert_allclose(
                _wide(got), wanted, 0, self.tolerances[name], equal_nan=False, err_msg=message
            )
            must_be_zero = np.where(self.zeros.get(name, False), _wide(got), 0)
            np.testing.assert_array_equal(must_be_zero, 0, err_msg=message)


def expect(inputs, *, tf32=False):
    """Allows twice the error of plain `jnp` attention in the input dtype, plus one rounding.

    With `tf32`, plain attention's products are a GPU's at JAX's default precision.
    """
    dtype, softcap = inputs.arrays["query"].dtype, inputs.options.get("softcap")
    constants, static = _constants(inputs), (softcap, inputs.twins)
    arrays = {"scale": inputs.options.get("scale", inputs.arrays["query"].shape[-1] ** -0.5)}
    arrays |= inputs.arrays
    values, sizes = _exact(*jax.tree.map(_wide, (arrays, inputs.cotangents)), static, *constants)
    with np.errstate(over="ignore"):  # In bias entries that hide their pairs.
        narrow = jax.tree.map(lambda x: np.asarray(x).astype(dtype), (arrays, inputs.cotangents))
    plain = _plain(*narrow, static, tf32, *constants)
    given = inputs.cotangents | inputs.arrays
    values = {name: values[name] for name in given}
    tolerances = {}
    for name, exact in values.items():
        finite = np.isfinite(exact)
        error = np.abs(_wide(plain[name])[finite] - exact[finite]).max(initial=0)
        if not np.isfinite(error):
            raise OverflowError(f"Plain attention overflows in {name}, so it bounds nothing.")
        size = np.abs(sizes.get(name, exact)[finite]).max(initial=0)
        rounding = max(float(jnp.finfo(x).eps) for x in (dtype, given[name].dtype))
        if tf32 and name in sizes and sums_rows(name, given[name]):
            rounding = max(rounding, _SPLIT_PRODUCT_ROUNDING)
        tolerances[name] = float(2 * error + rounding * size)
        if (
            name == "lse" and softcap is None and not inputs.twins
        ):  # A GPU's tanh is good to 11 bits only.
            tolerances[name] = min(tolerances[name], _LSE_TOLERANCE * max(size, 1))
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in given.items()}
    return Expected(values, tolerances, types, inputs.unreached(inputs.visible))


def sums_rows(name, x):
    """Whether this is a bias or a score's array of one entry a query, which all keys share."""
    return (name == "bias" and x.shape[-1:] in ((), (1,))) or name == "by_query"


def expect_pooled(draws, sums):
    """`expect` for each draw, with one bound over all draws for the gradients named in `sums`.

    Twice plain attention's error in one long sum, such as the scale's gradient, is a matter of
    luck. So the contract holds the draws of such a sum to rule 7 as one array.
    """
    expectations = [expect(inputs) for inputs in draws]
    pooled = {name: max(x.tolerances[name] for x in expectations) for name in sums}
    return [x._replace(tolerances=x.tolerances | pooled) for x in expectations]


def with_lse_roundings(inputs, expected, name="query"):
    """Gives a float32 gradient the contract's further roundings: as many as the largest `|lse|`."""
    if inputs.arrays["query"].dtype != np.float32:
        return expected
    arrays = {"scale": inputs.options.get("scale", inputs.arrays["query"].shape[-1] ** -0.5)}
    wide = jax.tree.map(_wide, (arrays | inputs.arrays, inputs.cotangents))
    static = inputs.options.get("softcap"), inputs.twins
    lse = _exact(*wide, static, *_constants(inputs))[0]["lse"]
    rounding = np.finfo(np.float32).eps * np.abs(expected.values[name]).max()
    bound = expected.tolerances[name] + np.abs(lse[np.isfinite(lse)]).max() * rounding
    return expected._replace(tolerances=expected.tolerances | {name: bound})


def _wide(x):
    return np.asarray(x).astype(np.float64)


def _sum_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _by_key_head(x, key):
    """Sums `[..., S, N, D]` over the query heads that share each head of `key`."""
    return x.reshape(*key.shape[:-1], -1, x.shape[-1]).sum(-2)


def _constants(inputs):
    """Which pairs are visible, their positions, and what dropout multiplies them by."""
    shape, gain = inputs.allowed.shape, np.float64(1)
    if rate := inputs.options.get("dropout_rate"):
        dropout = {n: x for n, x in (inputs.options | inputs.data).items() if "dropout" in n}
        gain = dropout_pattern("reference", shape, np.float32, **dropout) / (1 - rate)
    return inputs.visible, *inputs.positions, gain


@functools.partial(jax.jit, static_argnums=0)
def _hidden_by_score(twins, arrays, i, j):
    entries = score_twins.entries(twins, arrays, i, j)
    return score_twins.apply(twins, jnp.ones(i.shape), entries, i, j) <= -(2**24)


@functools.partial(jax.jit, static_argnums=0)
def _to_arrays(twins, arrays, shares, i, j):
    """Sums each pair's share into the scores' arrays. One array of `shares` may serve for all."""
    zeros = {name: jnp.zeros(arrays[name].shape) for twin in twins for name in twin.names}
    shares = shares if isinstance(shares, dict) else dict.fromkeys(zeros, shares.astype(float))
    return jax.vjp(lambda arrays: score_twins.entries(twins, arrays, i, j), zeros)[1](shares)[0]


@functools.partial(jax.jit, static_argnums=0)
def _scored(twins, x, arrays, i, j):
    """The scores, and their partial derivatives by the old score and by each pair's entries."""
    fn = lambda x, entries: score_twins.apply(twins, x, entries, i, j)
    new, pull_back = jax.vjp(fn, x, score_twins.entries(twins, arrays, i, j))
    return new, *pull_back(jnp.ones_like(new))


def _exact(arrays, cotangents, static, visible, i, j, gain):
    """Both passes by hand. Also returns, for gradients that are long sums, their terms' size.

    Such a sum may cancel to nearly nothing, so its one rounding is that of the terms' 2-norm.
    """
    (softcap, twins), distance = static, np.abs(i - j)
    group = arrays["query"].shape[-2] // arrays["key"].shape[-2]
    q, d_output = arrays["query"].swapaxes(-2, -3), cotangents["output"].swapaxes(-2, -3)
    k, v = (np.repeat(arrays[name], group, -2).swapaxes(-2, -3) for name in ("key", "value"))
    per_head = lambda name, default: np.reshape(arrays.get(name, default), (-1, 1, 1))

    dots = q @ k.mT
    scores, steepness = dots * arrays["scale"], 1
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
        steepness = 1 - (scores / softcap) ** 2
    scores = scores + np.where(visible, arrays.get("bias", 0), 0)
    scores, slope, by_entry = scores - per_head("alibi_slopes", 0) * distance, 1, {}
    if twins:
        with jax.enable_x64():
            found = _scored(twins, scores, arrays, i, j)
        scores, slope, by_entry = jax.tree.map(lambda x: np.where(visible, x, 0), found)
    scores = np.where(visible, scores, -np.inf)
    sink = per_head("sinks", -np.inf)
    top = np.maximum(scores.max(-1, keepdims=True), sink)
    top = np.where(top == -np.inf, 0, top)
    total = np.exp(scores - top).sum(-1, keepdims=True) + np.exp(sink - top)
    lse = top + np.log(total, out=np.full_like(total, -np.inf), where=total > 0)
    weights, sunk = (np.exp(x - top) / np.where(total > 0, total, 1) for x in (scores, sink))

    d_weights = (d_output @ v.mT) * gain
    delta = (weights * d_weights).sum(-1, keepdims=True)
    if "lse" in cotangents:
        delta -= cotangents["lse"].mT[..., None]
    d_scores = weights * (d_weights - delta)
    shares, d_scores = {name: d_scores * x for name, x in by_entry.items()}, d_scores * slope
    d_qk = d_scores * steepness * arrays["scale"]
    values = dict(
        output=((weights * gain) @ v).swapaxes(-2, -3),
        lse=lse[..., 0].mT,
        query=(d_qk @ k).swapaxes(-2, -3),
        key=_by_key_head((d_qk.mT @ q).swapaxes(-2, -3), arrays["key"]),
        value=_by_key_head(((weights * gain).mT @ d_output).swapaxes(-2, -3), arrays["value"]),
    )
    sums = dict(
        scale=(d_scores * steepness * dots, ()),
        bias=(d_scores, np.shape(arrays.get("bias"))),
        alibi_slopes=(-d_scores * distance, (q.shape[-3], 1, 1)),
        sinks=(-sunk * delta, (q.shape[-3], 1, 1)),
    )
    sizes = {}
    for name in sums.keys() & arrays.keys():
        terms, shape = sums[name]
        total, squares = (_sum_to(x, shape).reshape(arrays[name].shape) for x in (terms, terms**2))
        values[name], sizes[name] = total, np.maximum(np.abs(total), np.sqrt(squares))
    if twins:
        with jax.enable_x64():
            both = shares, jax.tree.map(np.square, shares)
            totals, squares = (jax.device_get(_to_arrays(twins, arrays, x, i, j)) for x in both)
        values |= totals
        sizes |= {name: np.maximum(np.abs(x), np.sqrt(squares[name])) for name, x in totals.items()}
    return values, sizes


_exact_einsum = functools.partial(jnp.einsum, precision="highest")
_to_tf32 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tf32_einsum(spec, a, b):
    """Rounds the factors of every product, those of the backward pass too."""
    return _exact_einsum(spec, _to_tf32(a), _to_tf32(b))


_tf32_einsum.defvjp(
    lambda spec, a, b: jax.vjp(functools.partial(_exact_einsum, spec), _to_tf32(a), _to_tf32(b)),
    lambda _, pull_back, cotangent: pull_back(_to_tf32(cotangent)),
)


def _textbook(arrays, static, tf32, visible, i, j, gain):
    """Textbook attention, every step in the input dtype. Empty rows are blanked afterwards."""
    (softcap, twins), dtype = static, arrays["query"].dtype
    sees, einsum = visible.any(-1, keepdims=True), _tf32_einsum if tf32 else _exact_einsum
    q, k, v = arrays["query"], arrays["key"], arrays["value"]
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    x = einsum("...tnd,...snd->...nts", q, k) * arrays["scale"]
    if softcap is not None:
        x = softcap * jnp.tanh(x / softcap)
    if "bias" in arrays:
        x += jnp.where(visible, arrays["bias"], 0)
    if "alibi_slopes" in arrays:
        x -= arrays["alibi_slopes"][:, None, None] * jnp.abs(i - j).astype(dtype)
    if twins:
        given = x, score_twins.entries(twins, arrays, i, j)
        given = jax.tree.map(lambda x: jnp.where(visible, x, jax.lax.stop_gradient(x)), given)
        x = score_twins.apply(twins, *given, i, j)
    x, live = jnp.where(visible, x, -jnp.inf), sees
    if "sinks" in arrays:
        sinks = jnp.broadcast_to(arrays["sinks"][:, None, None], sees.shape)
        x, live = jnp.concatenate([x, sinks], -1), True
    x = jnp.where(live, x, 0)
    weights = jnp.where(sees, jax.nn.softmax(x)[..., : k.shape[-3]], 0) * gain.astype(dtype)
    lse = jnp.where(live, jax.nn.logsumexp(x, -1, keepdims=True), -jnp.inf)
    return dict(output=einsum("...nts,...snd->...tnd", weights, v), lse=lse[..., 0].mT)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _plain(arrays, cotangents, static, tf32, *constants):
    def forward(arrays):
        results = _textbook(arrays, static, tf32, *constants)
        return {name: results[name] for name in cotangents}

    return with_gradients(forward, arrays, cotangents)


@functools.partial(jax.jit, static_argnums=2)
def _plain_tangents(arrays, tangents, static, *constants):
    return jax.jvp(lambda x: _textbook(x, static, False, *constants), (arrays,), (tangents,))[1]


def expect_tangents(inputs, tangents):
    """`expect` for forward mode. `tangents` has an entry for each of the inputs' arrays."""
    dtype, static = inputs.arrays["query"].dtype, (inputs.options.get("softcap"), inputs.twins)
    scale = inputs.options.get("scale", inputs.arrays["query"].shape[-1] ** -0.5)
    given, constants = (
        (dict(scale=scale) | inputs.arrays, dict(scale=0) | tangents),
        _constants(inputs),
    )
    with jax.enable_x64():
        values = jax.device_get(_plain_tangents(*jax.tree.map(_wide, given), static, *constants))
    with np.errstate(over="ignore"):
        narrow = jax.tree.map(lambda x: np.asarray(x).astype(dtype), given)
    plain, rounding = _plain_tangents(*narrow, static, *constants), float(jnp.finfo(dtype).eps)
    tolerances = {
        name: 2 * np.abs(_wide(plain[name]) - x).max() + rounding * np.abs(x).max()
        for name, x in values.items()
    }
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in inputs.cotangents.items()}
    return Expected(values, tolerances, types, inputs.unreached(inputs.visible))
