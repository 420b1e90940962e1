"""The Linen layers."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import jax
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options
from maskattn._base import checks
from maskattn._cache import storage
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import attention_fn, constant_mask, core, layer_checks, weight_hooks
from maskattn._problem.scores import Scores, as_scores

_CACHE = ("cache", "kv")


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """Linen's layer of this name, with its arguments and parameter tree, on maskattn's attention.

    With `decode=True`, `init` makes the variable `kv` in the collection `cache`: a `KVCache` as
    long as the input.

    Attributes:
        num_kv_heads: fewer than `num_heads` for grouped-query attention.
        implementation: as in `maskattn.MultiHeadAttention`, as are the attributes up to `rope`.
            Here `scale` and `alibi_slopes` are always constants, and the norms are Linen modules.
        cache_options: `capacity`, `dtype`, `window`, `key_scale`, `value_scale` and `sharding`,
            as in `KVCache.create`. The capacity defaults to `window`, or else to the length of
            the input to `init`; the dtype to the compute dtype.
        score: as in `dot_product_attention`. Pass one that has parameters to the call.
        use_bias: as in `maskattn.MultiHeadAttention`, as are `mask`, `value_norm` and
            `value_head_dim`.
    """

    use_bias: bool | Collection[str] = True  # type: ignore[assignment]
    num_kv_heads: int | None = None
    implementation: Implementation = None
    scale: ArrayLike | None = None
    softcap: float | None = None
    alibi_slopes: ArrayLike | Sequence[float] | None = None
    use_sinks: bool = False
    query_norm: core.Transform | None = None
    key_norm: core.Transform | None = None
    rope: core.Rope | None = None
    cache_options: Mapping[str, object] | None = None
    # By keyword only, so that `parent` and `name` keep their released places.
    score: Scores = dataclasses.field(default=None, kw_only=True)
    mask: masks.Mask | ArrayLike | None = dataclasses.field(default=None, kw_only=True)
    value_norm: core.Transform | None = dataclasses.field(default=None, kw_only=True)
    value_head_dim: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        attention_fn.refuse_foreign(self.attention_fn, nn.dot_product_attention)
        hooks = dict(value_norm=self.value_norm, rope=self.rope)
        layer_checks.hooks(self.normalize_qk, self.query_norm, self.key_norm, **hooks)
        layer_checks.features(
            num_heads=self.num_heads,
            out_features=self.out_features,
            value_head_dim=self.value_head_dim,
        )
        layer_checks.dtypes(dtype=self.dtype, param_dtype=self.param_dtype)
        layer_checks.dropout_rate(self.dropout_rate)
        as_scores(self.score)
        checks.static_bool("use_sinks", self.use_sinks)
        # A Linen module is often a static argument, and so has to hash.
        self.use_bias = layer_checks.use_bias(self.use_bias)
        self.mask = constant_mask.frozen(self.mask)
        self.scale = layer_checks.constant("scale", self.scale, ())
        self.alibi_slopes = layer_checks.constant(
            "alibi_slopes", self.alibi_slopes, (self.num_heads,)
        )
        if self.cache_options is not None:
            self.cache_options = layer_checks.cache_options(self.cache_options)
        super().__post_init__()

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | KVCache | None = None,
        inputs_v: ArrayLike | None = None,
        *,
        inputs_kv: ArrayLike | KVCache | None = None,
        mask: masks.Mask | ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool | Sequence[int] | ArrayLike = False,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        score: Scores = None,
        valid: ArrayLike | None = None,
        query_offset: ArrayLike | None = None,
        causal_step: bool = True,
        sow_stats: bool = False,
    ) -> jax.Array:
        """Attends from `inputs_q [..., T, features]`.

        The arguments are Flax's, and those that the call of `maskattn.MultiHeadAttention` adds.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("Got inputs_kv as well as inputs_k or inputs_v. Leave it out.")
            inputs_k = inputs_kv
        decode = self.decode and not isinstance(inputs_k, KVCache)
        cache = self._read_cache() if decode else None
        has_cache = cache is not None
        options = Options(bias, mask, is_causal=is_causal, query_offset=query_offset, score=score)
        given = inputs_q, inputs_k, inputs_v
        call, inputs = core.check_call(
            given, options, valid, input_positions, causal_step, decode=decode, has_cache=has_cache
        )
        features = inputs[0].shape[-1]
        head_dim = layer_checks.head_dim(
            self.qkv_features or features, self.num_heads, self.num_kv_heads
        )
        kv_heads, value_dim = self.num_kv_heads or self.num_heads, self.value_head_dim or head_dim
        layer_checks.memory_heads(call.memory, kv_heads, head_dim, value_dim)
        projected = self._project(dict(zip(("query", "key", "value"), inputs)), head_dim)
        dtype, norms = core.compute_dtype(self.dtype, projected, call.memory), self._norms()
        prepared = core.prepare(projected, call, cache, norms=norms, rope=self.rope, dtype=dtype)

        shape = (self.num_heads,), self.param_dtype
        sinks = self.param("sinks", nn.initializers.zeros, *shape) if self.use_sinks else None
        rng = None
        settings = "deterministic", self.deterministic, deterministic
        if self.dropout_rate and not nn.merge_param(*settings):
            rng = self.make_rng("dropout") if dropout_rng is None else dropout_rng
        options = core.options_of(self, call, sinks, rng)
        hooks, sow = self._hooks(sow_weights), attention_fn.stats_sower(self, sow_stats)
        output, cache = core.run(prepared, call, cache, options, hooks, sow)
        if decode:
            # As in Flax, the call that finds no cache makes an empty one, and attends without it.
            self.put_variable(*_CACHE, self._new_cache(*prepared[1:]) if cache is None else cache)
        return self._dense(
            features=self.out_features or features,
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
            name="out",
        )(output)

    @nn.compact
    def project_kv(
        self,
        inputs_k: ArrayLike,
        inputs_v: ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        dtype: DTypeLike | None = None,
        **options: Unpack[core.StorageOptions],
    ) -> KVCache:
        """Projects an encoder's output once, for any number of calls to take as `inputs_k`.

        The arguments are those of `maskattn.MultiHeadAttention.project_kv`.
        """
        inputs = core.check_kv(inputs_k, inputs_v, valid)
        # The default width is the queries', which are not here, so the parameters have to say it.
        if self.qkv_features is None and self.has_variable("params", "key"):
            head_dim = nn.unbox(self.get_variable("params", "key"))["kernel"].shape[-1]
        else:
            features = self.qkv_features or inputs[0].shape[-1]
            head_dim = layer_checks.head_dim(features, self.num_heads, self.num_kv_heads)
        projected = self._project(dict(zip(("key", "value"), inputs)), head_dim)
        return core.store_kv(
            projected,
            valid,
            dict(options, dtype=dtype),
            norms=self._norms(),
            rope=self.rope,
            dtype=core.compute_dtype(self.dtype, projected),
        )

    # The helpers are `nowrap` so that they stay out of name stacks and `capture_intermediates`.

    @nn.nowrap
    def _dense(self, name: str, **arguments: Any) -> nn.DenseGeneral:
        return nn.DenseGeneral(
            name=name,
            use_bias=layer_checks.has_bias(self.use_bias, name),
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            **arguments,
        )

    @nn.nowrap
    def _project(self, inputs: Mapping[str, jax.Array], head_dim: int) -> core.Heads:
        """Applies the projection of each name to its input."""
        kv_heads = self.num_kv_heads or self.num_heads
        dense = functools.partial(
            self._dense,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        features = dict(
            query=(self.num_heads, head_dim),
            key=(kv_heads, head_dim),
            value=(kv_heads, self.value_head_dim or head_dim),
        )
        return tuple(dense(name, features=features[name])(x) for name, x in inputs.items())

    @nn.nowrap
    def _norms(self) -> core.Norms:
        if not self.normalize_qk:
            return self.query_norm, self.key_norm, self.value_norm
        norm = functools.partial(
            nn.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
        )
        return norm(name="query_ln"), norm(name="key_ln"), self.value_norm

    @nn.nowrap
    def _hooks(self, sow_weights: object) -> weight_hooks.WeightHooks:
        factories = (self.qk_attn_weights_einsum_cls, self.attn_weights_value_einsum_cls)
        einsums = (None if factory is None else factory() for factory in factories)
        return attention_fn.hooks_for(self, sow_weights, *einsums)

    @nn.nowrap
    def _read_cache(self) -> KVCache | None:
        if self.has_variable("cache", "cached_key"):
            raise ValueError(
                "The collection 'cache' holds cached_key, so Flax's own layer made it. This layer"
                " takes Flax's parameters, but its cache must come from its own init."
            )
        if not self.has_variable(*_CACHE):
            return None
        cache = core.checked_cache(self.get_variable(*_CACHE))
        layer_checks.same_cache(self.cache_options or {}, cache)
        return cache

    @nn.nowrap
    def _new_cache(self, key: jax.Array, value: jax.Array) -> KVCache:
        defaults = dict(dtype=key.dtype, sharding=storage.storage_sharding(key))
        return core.create_cache(key.shape, value.shape[-1], defaults, self.cache_options or {})


class MultiHeadAttention(MultiHeadDotProductAttention):
    """`MultiHeadDotProductAttention`, for checkpoints whose scopes are `MultiHeadAttention_0`..."""


class _CallKeywords(TypedDict, total=False):
    is_causal: bool
    input_positions: ArrayLike | None
    bias: ArrayLike | None
    score: Scores
    valid: ArrayLike | None
    query_offset: ArrayLike | None
    causal_step: bool
    sow_stats: bool


class SelfAttention(MultiHeadDotProductAttention):
    """`MultiHeadDotProductAttention` with one input, for scopes named `SelfAttention_0`..."""

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: ArrayLike,
        mask: masks.Mask | ArrayLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool | Sequence[int] | ArrayLike = False,
        **extras: Unpack[_CallKeywords],
    ) -> jax.Array:
        """As in Flax. `extras` are the other keywords of `MultiHeadDotProductAttention`'s call."""
        return super().__call__(
            inputs_q,
            mask=mask,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
            **extras,
        )
