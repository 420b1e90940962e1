"""The NNX layer."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import DotGeneralT, Initializer, PrecisionLike, PromoteDtypeFn
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options
from maskattn._base import checks, compat
from maskattn._cache import cache_checks
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import attention_fn, constant_mask, core, layer_checks, rotary
from maskattn._layers.weight_hooks import Hooks
from maskattn._problem.scores import Scores, as_scores, value_of


class _FlaxKeywords(TypedDict, total=False):
    """The keywords of `nnx.MultiHeadAttention`, for a type checker. Flax has their defaults."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    broadcast_dropout: bool
    dropout_rate: float
    deterministic: bool | None
    precision: PrecisionLike
    kernel_init: Initializer
    out_kernel_init: Initializer | None
    bias_init: Initializer
    out_bias_init: Initializer | None
    attention_fn: Callable[..., jax.Array]
    decode: bool | None
    normalize_qk: bool
    qkv_promote_dtype: PromoteDtypeFn
    out_promote_dtype: PromoteDtypeFn
    ln_promote_dtype: PromoteDtypeFn
    qkv_dot_general: DotGeneralT | None
    out_dot_general: DotGeneralT | None
    qkv_dot_general_cls: Callable[..., DotGeneralT] | None
    out_dot_general_cls: Callable[..., DotGeneralT] | None
    keep_rngs: bool
    kernel_metadata: Mapping[str, object]
    out_kernel_metadata: Mapping[str, object]
    bias_metadata: Mapping[str, object]
    out_bias_metadata: Mapping[str, object]
    query_ln_scale_metadata: Mapping[str, object]
    key_ln_scale_metadata: Mapping[str, object]


class MultiHeadAttention(nnx.MultiHeadAttention):
    """A drop-in `nnx.MultiHeadAttention`, with the same parameter tree, on maskattn's attention.

    `num_heads`, `in_features`, `qkv_features`, `out_features`, `num_kv_heads`, `in_kv_features`
    and `rngs` are as in Flax.

    Args:
      implementation: As in `dot_product_attention`.
      scale: Multiplies the scores; `head_dim ** -0.5` by default. It is a constant, outside the
        layer's state, unless it is given as an `nnx.Variable`. An `nnx.Param` is trained.
      softcap: Bounds the scores by `softcap * tanh(score / softcap)`.
      alibi_slopes: `[num_heads]`. A constant or a variable, like `scale`.
      score: As in `dot_product_attention`. Its arrays join the state; an `nnx.Param` is trained.
      mask: Intersects with each call's mask, in training and decoding. It is a constant unless it
        is given as an `nnx.Variable`, as for a window that differs between stacked layers.
      use_bias: A bool, or which of "query", "key", "value" and "out" have a bias.
      value_head_dim: The values' head size, if it is not that of the queries and keys.
      use_sinks: Adds the parameter `sinks`, one logit a head, initially 0.
      query_norm: A module applied to the queries `[..., T, N, D]`, such as `nnx.RMSNorm(D)`.
      key_norm: The same for the keys.
      value_norm: The same for the values.
      rope: `rope(x, positions)`, applied to queries and keys `[..., T, heads, D]` after the norms,
        with `positions [..., T]`. See `maskattn.rotary`. An `nnx.RoPE` also works.
      **flax_arguments: Any keyword of `nnx.MultiHeadAttention` except a custom `attention_fn`.

    Attributes:
      cache: After `init_cache`, an `nnx.Cache` whose value is a `KVCache`.
    """

    # Defaults for a layer that was pickled before these attributes existed.
    score: Scores = None
    mask: Any = None
    value_norm: core.Transform | None = None
    value_head_dim: int | None = None

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        rngs: nnx.Rngs,
        implementation: Implementation = None,
        scale: ArrayLike | nnx.Variable | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | Sequence[float] | nnx.Variable | None = None,
        score: Scores = None,
        mask: masks.Mask | ArrayLike | nnx.Variable | None = None,
        use_bias: bool | Collection[str] = True,
        value_head_dim: int | None = None,
        use_sinks: bool = False,
        query_norm: core.Transform | None = None,
        key_norm: core.Transform | None = None,
        value_norm: core.Transform | None = None,
        rope: core.Rope | None = None,
        **flax_arguments: Unpack[_FlaxKeywords],
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, but got {type(rngs).__name__}.")
        layer_checks.sizes(in_features=in_features, out_features=out_features)
        layer_checks.sizes(in_kv_features=in_kv_features, value_head_dim=value_head_dim)
        given: Any = flax_arguments.get
        layer_checks.dtypes(dtype=given("dtype"), param_dtype=given("param_dtype"))
        features = in_features if qkv_features is None else qkv_features
        layer_checks.head_dim(features, num_heads, num_kv_heads)
        layer_checks.transforms(given("normalize_qk"), query_norm, key_norm, value_norm, rope)
        use_bias = layer_checks.use_bias(use_bias)
        default_fn = nnx.dot_product_attention
        attention_fn.require_default(given("attention_fn", default_fn), default_fn)
        checks.dropout_rate(given("dropout_rate", 0.0))
        keywords: Any = dict(flax_arguments, rngs=rngs, use_bias=bool(use_bias))
        sizes = (num_heads, in_features, qkv_features, out_features, num_kv_heads, in_kv_features)
        super().__init__(*sizes, **keywords)
        # Flax's own cache is never filled, so reading it should fail.
        del self.cached_key, self.cached_value, self.cache_index
        self.value_head_dim = value_head_dim
        if self._value_dim != self.head_dim:
            # Flax's layer has one head size, so V and the output come from a second one.
            sizes = (num_heads, in_features, num_heads * self._value_dim, *sizes[3:])
            other = nnx.MultiHeadAttention(*sizes, **keywords)
            self.value, self.out = other.value, other.out
        self.use_bias = use_bias  # type: ignore[assignment]
        for name in layer_checks.PROJECTIONS:
            if not layer_checks.has_bias(use_bias, name):
                projection = getattr(self, name)
                projection.use_bias, projection.bias = False, nnx.data(None)

        self.implementation = implementation
        self.scale = _setting("scale", scale, ())
        self.softcap = softcap
        self.alibi_slopes = _setting("alibi_slopes", alibi_slopes, (num_heads,))
        self.score = nnx.data(score) if as_scores(score) else None
        self.mask = _setting("mask", mask)
        use_sinks = checks.static_bool("use_sinks", use_sinks)
        sinks = nnx.Param(jnp.zeros(num_heads, self.param_dtype)) if use_sinks else None
        self.sinks = nnx.data(sinks)
        self.query_norm, self.key_norm, self.value_norm = query_norm, key_norm, value_norm
        self.rope = rope
        self.cache: nnx.Cache[KVCache] | None = nnx.data(None)
        self._cache_dtype_is_provisional = False

    def __call__(  # type: ignore[override]
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | KVCache | None = None,
        inputs_v: ArrayLike | None = None,
        *,
        mask: masks.Mask | ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool | Sequence[int] | ArrayLike = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: NamedSharding | PartitionSpec | None = None,
        qkv_sharding: NamedSharding | PartitionSpec | None = None,
        input_positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        score: Scores = None,
        valid: ArrayLike | None = None,
        query_offset: ArrayLike | None = None,
        causal_step: bool = True,
        sow_stats: bool = False,
    ) -> jax.Array:
        """Computes attention from `inputs_q [..., T, features]`, and its output projection.

        `inputs_v`, `deterministic`, `rngs`, `out_sharding` and `qkv_sharding` are as in Flax.

        Args:
          inputs_k: May be what `project_kv` returned. The layer then leaves its own cache alone,
            whatever `decode` says, and `valid` and `input_positions` describe only the queries.
          mask: A `masks.Mask`, or an array as in Flax. While decoding, arrays address cache slots.
          sow_weights: True sows the dense weights, and so runs on `"reference"`. Query slots `[R]`
            sow those rows, `[..., N, R, S]`, and keep the implementation.
          decode: Appends any number of tokens to the cache, and attends over it.
          is_causal: Masks later tokens, whatever `mask` and `causal_step` say.
          input_positions: `[..., T]` or `[..., T, A]`, for `rope`. The default counts real tokens.
          bias: Added to the scores; broadcasts to `[..., N, T, S]`.
          score: As in `dot_product_attention`. It runs after the constructor's `score`.
          valid: `[..., T]`, True or 1 for real tokens. Each sequence's result is that of running it
            alone, without its padding.
          query_offset: As in `dot_product_attention`, for `T != S` without a cache.
          causal_step: While decoding, intersects the mask with `masks.causal()` unless it contains
            that already. False leaves causality to `mask` and `is_causal`, as without a cache.
          sow_stats: Sows the call's `maskattn.Stats` as the intermediate `attention_stats`.
        """
        decode = not isinstance(inputs_k, KVCache) and _flag("decode", decode, self.decode)
        options = Options(bias, mask, is_causal=is_causal, query_offset=query_offset, score=score)
        given = inputs_q, inputs_k, inputs_v
        call = core.check_call(
            given, options, valid, input_positions, causal_step, decode=decode, has_cache=decode
        )
        head_shape = self.num_kv_heads, self.head_dim, self._value_dim
        layer_checks.encoder_heads(call.encoder_kv, *head_shape)
        projected = self._project(call.inputs, qkv_sharding)
        dtype = core.compute_dtype(self.dtype, projected, call.encoder_kv)
        cache = self._read_cache(dtype) if decode else None
        heads = core.prepare(projected, call, cache, self._transforms(), dtype)

        sinks = None if self.sinks is None else self.sinks[...]
        options = core.attention_options(self, call, sinks, self._dropout_rng(deterministic, rngs))
        hooks = Hooks(self, sow_weights, sow_stats)
        output, cache = core.attend(heads, call, cache, options, hooks)
        if cache is not None and self.cache is not None:
            before = self.cache.get_value().key
            may_widen = jax.typeof(before).weak_type and before.dtype == cache.key.dtype
            self.cache.set_value(_weakly_typed(cache) if may_widen else cache)
        return self.out(output, out_sharding=out_sharding)

    def project_kv(
        self,
        inputs_k: ArrayLike,
        inputs_v: ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        qkv_sharding: NamedSharding | PartitionSpec | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[core.StorageOptions],
    ) -> KVCache:
        """Projects an encoder's output once, for any number of calls to take as `inputs_k`.

        Args:
          inputs_k: `[..., S, features]`.
          inputs_v: The same shape; `inputs_k` by default.
          valid: `[..., S]`, True or 1 for real tokens. No call sees the others.
          qkv_sharding: As in the call.
          dtype: The layer's compute dtype by default; or `jnp.float8_e4m3fn` or `jnp.int8`.
          **options: `key_scale`, `value_scale` and `sharding`, as in `KVCache.create`.

        Returns:
          The keys and values, after the norms and `rope`, with token `s` in slot `s`.
        """
        project = functools.partial(self._project, sharding=qkv_sharding)
        inputs, stored = (inputs_k, inputs_v), dict(options, dtype=dtype)
        return core.project_kv(inputs, valid, stored, project, self._transforms(), self.dtype)

    def init_cache(  # type: ignore[override]
        self,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        **options: Unpack[core.CacheOptions],
    ) -> None:
        """Makes an empty cache, which decoding needs first.

        Layers that `nnx.vmap` has stacked get a cache each, stacked on the same leading axes as
        their parameters. The arguments describe one layer's.

        Args:
          input_shape: `[..., max_length, features]`.
          dtype: The layer's compute dtype by default; or `jnp.float8_e4m3fn` or `jnp.int8`.
          **options: `capacity`, `window`, `key_scale`, `value_scale` and `sharding`, as in
            `KVCache.create`. The capacity defaults to `window`, or else to `max_length`.
        """
        shape = cache_checks.batch_shape(input_shape, "input_shape")
        if len(shape) < 2:
            raise ValueError(f"input_shape must be [..., max_length, features], but got {shape}.")
        key_shape = shape[:-1] + (self.num_kv_heads, self.head_dim)
        defaults = dict(dtype=self.param_dtype if self.dtype is None else self.dtype)
        cache = core.create_cache(key_shape, self._value_dim, defaults, dict(options, dtype=dtype))
        if stack := self._stack_shape():
            cache = jax.tree.map(lambda x: jax.lax.broadcast(x, stack), cache)
        self._cache_dtype_is_provisional = dtype is None and self.dtype is None
        is_widest = cache.key.dtype == jax.dtypes.canonicalize_dtype(jnp.float64)
        may_widen = self._cache_dtype_is_provisional and not is_widest
        self.cache = nnx.Cache(_weakly_typed(cache) if may_widen else cache)

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """Sets the layer's mode, for `nnx.view`.

        Args:
          deterministic: if True, dropout is off.
          decode: if True, the layer uses its cache.
          batch_size: with `max_length`, makes a cache if the layer has none.
          max_length: that cache's capacity.
        """
        # `nnx.view_info` parses the list above, and needs it indented by two.
        if deterministic is not None:
            self.deterministic = deterministic
        if decode is not None:
            self.decode = decode
        if not decode or batch_size is None or max_length is None:
            return
        batch = cache_checks.batch_shape(batch_size, "batch_size")
        if self.cache is None:
            self.init_cache(batch + (max_length, self.in_features))
            return
        cache = layer_checks.stored_cache(self.cache.get_value())
        cache_batch = cache.lengths.shape[len(self._stack_shape()) :]
        if batch != cache_batch or (cache.window is None and max_length != cache.capacity):
            raise ValueError(
                f"batch_size={batch_size} and max_length={max_length} would not be used: the layer"
                f" has a cache of batch shape {cache_batch} and capacity {cache.capacity}."
                " Call init_cache for a new one, or leave them out."
            )

    @property
    def _value_dim(self) -> int:
        return self.value_head_dim or self.head_dim

    def _stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `nnx.vmap` or `nnx.scan` has added to the parameters."""
        unstacked = self.in_kv_features, self.num_kv_heads, self.head_dim
        shape = self.key.kernel.shape if isinstance(self.key, nnx.LinearGeneral) else unstacked
        if len(shape) > len(unstacked) and shape[-3:] != unstacked:
            raise ValueError(
                "init_cache needs layers that are stacked on leading axes, but key/kernel has"
                f" shape {shape}, where one layer's is {unstacked}. Call it inside the nnx.vmap"
                " that stacks them."
            )
        return shape[:-3]

    def _project(self, inputs: core.QKV, sharding: Any) -> core.QKV:
        for name, x in inputs.items():
            size = "in_features" if name == "query" else "in_kv_features"
            if x.shape[-1] != (wanted := getattr(self, size)):
                raise ValueError(
                    f"inputs_{name[0]} must have {size}={wanted} features, but got {x.shape}."
                )
        return {name: getattr(self, name)(x, out_sharding=sharding) for name, x in inputs.items()}

    def _transforms(self) -> core.HeadTransforms:
        norms = dict(query=self.query_norm, key=self.key_norm, value=self.value_norm)
        if self.normalize_qk:
            norms.update(query=self.query_ln, key=self.key_ln)
        rope = rotary.adapt_nnx_rope(self.rope) if isinstance(self.rope, nnx.RoPE) else self.rope
        return core.HeadTransforms(norms, rope)

    def _read_cache(self, dtype: jnp.dtype) -> KVCache:
        if self.cache is None:
            raise ValueError("decode=True needs a cache, but the layer has none: call init_cache.")
        cache = layer_checks.stored_cache(self.cache.get_value())
        # With no dtype given, `init_cache` took the parameters'. Wider inputs widen the cache.
        if self._cache_dtype_is_provisional and cache.key_scale is None:
            with jax.numpy_dtype_promotion("standard"):
                wider = jnp.promote_types(cache.key.dtype, dtype)
            return cache.replace(key=cache.key.astype(wider), value=cache.value.astype(wider))
        return cache

    def _dropout_rng(
        self, deterministic: bool | None, rngs: nnx.Rngs | nnx.RngStream | None
    ) -> jax.Array | None:
        if self.dropout_rate == 0 or _flag("deterministic", deterministic, self.deterministic):
            return None
        stream = rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        if stream is None:
            raise ValueError("Dropout needs rngs= in the call: the layer has keep_rngs=False.")
        if not callable(stream):
            raise TypeError(f"rngs must be an nnx.Rngs or RngStream, got {type(rngs).__name__}.")
        return stream()


def _weakly_typed(cache: KVCache) -> KVCache:
    """Marks the cache's dtype as one that wider inputs may widen.

    The carry of a `scan`, `fori_loop` or `while_loop` may change its dtype only if it is weakly
    typed: JAX then converts it once, ahead of the loop.
    """
    return cache.replace(key=compat.weakly_typed(cache.key), value=compat.weakly_typed(cache.value))


def _setting(name: str, given: Any, shape: tuple[int, ...] | None = None) -> Any:
    """A constant, or the caller's `nnx.Variable`, of numbers of `shape` or, with none, a mask.

    A traced constant raises, so that the state's tree never depends on what was traced.
    """
    if shape is None:
        constant = constant_mask.freeze(given)
    else:
        constant = layer_checks.constant(name, value_of(given), shape)
    if isinstance(given, nnx.Variable):
        return given
    if isinstance(constant, jax.core.Tracer | masks.Mask):  # Only a traced mask stays a `Mask`.
        advice = "Pass it to the call" if shape is None else "Compute it with NumPy"
        raise TypeError(
            f"{name} is a constant of the layer, but holds a traced value. {advice},"
            f" or pass nnx.Variable({name}) to keep it in the layer's state."
        )
    return constant


def _flag(name: str, in_call: bool | None, in_layer: bool | None) -> bool:
    if in_call is None and in_layer is None:
        raise ValueError(f"{name} must be True or False, in the constructor or the call; got None.")
    return checks.static_bool(name, in_layer if in_call is None else in_call)
