"""One functional face on the NNX and Linen layers, and attention in NumPy to check them by."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import maskattn
import maskattn.linen

FEATURES, HEADS, KV_HEADS, HEAD_DIM = 12, 4, 2, 8
APIS = (("nnx", "nnx"), ("linen", "linen"))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * 100.0 ** (-np.arange(half, dtype=np.float32) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q, k, v, visible, *, scale=None, softcap=None, bias=0.0, sinks=None):
    """Float64 attention of `[..., T, N, D]` over `[..., S, K, D]`. An empty row is 0."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = np.einsum("...tnd,...snd->...nts", q, k) * (scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = np.where(visible, np.exp(scores + bias), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("...nts,...snd->...tnd", weights / np.where(total > 0, total, 1), v)


class Layer:
    """Our layer of either API, with random parameters in a plain dict."""

    def __init__(self, api, **settings):
        self.api = api
        self.settings = dict(qkv_features=HEADS * HEAD_DIM, num_kv_heads=KV_HEADS) | settings
        if api == "nnx":
            shapes = nnx.to_pure_dict(nnx.state(nnx.eval_shape(self._nnx), nnx.Param))
        else:
            x = jnp.zeros((1, FEATURES))
            shapes = jax.eval_shape(self._linen().init, jax.random.key(0), x)["params"]
        leaves, tree = jax.tree.flatten(shapes)
        self.params = tree.unflatten(
            jnp.asarray(0.3 * normal(i, *x.shape), x.dtype) for i, x in enumerate(leaves)
        )

    def __call__(self, *inputs, params=None, **call):
        params = self.params if params is None else params
        if self.api == "nnx":
            return self._nnx(params)(*inputs, decode=False, **call)
        return self._linen().apply({"params": params}, *inputs, **call)

    def cache(self, batch_shape, length, **options):
        """An empty `KVCache`, made as a user of that API would make it."""
        shape = (*batch_shape, length, FEATURES)
        if self.api == "nnx":
            layer = self._nnx(self.params)
            layer.init_cache(shape, **options)
            return layer.cache.get_value()
        module = self._linen(decode=True, cache_options=options)
        init = lambda x: module.apply({"params": self.params}, x, mutable="cache")[1]
        return jax.jit(init)(jnp.zeros(shape))["cache"]["kv"]

    def step(self, cache, *inputs, params=None, **call):
        params = self.params if params is None else params
        if self.api == "nnx":
            layer = self._nnx(params)
            layer.cache = nnx.Cache(cache)
            return layer(*inputs, decode=True, **call), layer.cache.get_value()
        variables = {"params": params, "cache": {"kv": cache}}
        output, state = self._linen(decode=True).apply(variables, *inputs, mutable="cache", **call)
        return output, state["cache"]["kv"]

    def project_kv(self, *inputs, params=None, **options):
        params = self.params if params is None else params
        if self.api == "nnx":
            return self._nnx(params).project_kv(*inputs, **options)
        return self._linen().apply({"params": params}, *inputs, method="project_kv", **options)

    def project(self, name, x):
        weights = jax.tree.map(lambda w: np.asarray(w).astype(np.float64), self.params[name])
        spec = "...nd,ndf->...f" if name == "out" else "...f,fnd->...nd"
        return np.einsum(spec, x, weights["kernel"]) + weights["bias"]

    def _linen(self, **settings):
        return maskattn.linen.MultiHeadDotProductAttention(HEADS, **self.settings, **settings)

    def _nnx(self, params=None):
        make = lambda: maskattn.MultiHeadAttention(
            HEADS, FEATURES, rngs=nnx.Rngs(0), **self.settings
        )
        if params is None:
            return make()
        graph, state = nnx.split(nnx.eval_shape(make))
        nnx.replace_by_pure_dict(state, params)
        return nnx.merge(graph, state)
