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
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import attention_fn, constant_mask, core, layer_checks
from maskattn._layers.weight_hooks import Hooks
from maskattn._problem.scores import Scores, as_scores

_CACHE = ("cache", "kv")


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """A drop-in for Linen's layer, with the same parameter tree, on maskattn's attention.

    It takes Flax's attributes, and these as `maskattn.MultiHeadAttention` describes them:
    `use_bias`, `implementation`, `scale`, `softcap`, `alibi_slopes`, `use_sinks`, `query_norm`,
    `key_norm`, `value_norm`, `rope`, `score`, `mask` and `value_head_dim`. Here the norms are Linen
    modules and the rest are constants, so pass a score that has parameters to the call.

    Attributes:
      num_kv_heads: Fewer than `num_heads` for grouped-query attention.
      cache_options: With `decode=True`, `init` makes a `KVCache`, the variable `kv` in the
        collection `cache`, from this `capacity`, `dtype`, `window`, `key_scale`, `value_scale` and
        `sharding` for `KVCache.create`. The capacity defaults to `window`, or else to the input's
        length, and the dtype to the compute dtype.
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
    # Keyword-only, so that calls which pass `parent` and `name` by position keep working.
    score: Scores = dataclasses.field(default=None, kw_only=True)
    mask: masks.Mask | ArrayLike | None = dataclasses.field(default=None, kw_only=True)
    value_norm: core.Transform | None = dataclasses.field(default=None, kw_only=True)
    value_head_dim: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        attention_fn.require_default(self.attention_fn, nn.dot_product_attention)
        norms = self.query_norm, self.key_norm, self.value_norm
        layer_checks.transforms(self.normalize_qk, *norms, self.rope)
        layer_checks.sizes(num_heads=self.num_heads, out_features=self.out_features)
        layer_checks.sizes(value_head_dim=self.value_head_dim)
        layer_checks.dtypes(dtype=self.dtype, param_dtype=self.param_dtype)
        checks.dropout_rate(self.dropout_rate)
        as_scores(self.score)
        checks.static_bool("use_sinks", self.use_sinks)
        # A Linen module is often a static argument, and so has to hash.
        self.use_bias = layer_checks.use_bias(self.use_bias)
        self.mask = constant_mask.freeze(self.mask)
        self.scale = layer_checks.constant("scale", self.scale, ())
        heads = (self.num_heads,)
        self.alibi_slopes = layer_checks.constant("alibi_slopes", self.alibi_slopes, heads)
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
        """Computes attention from `inputs_q [..., T, features]`, and its output projection.

        `inputs_kv` and `dropout_rng` are as in Flax. See `maskattn.MultiHeadAttention.__call__` for
        the other arguments.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("Got inputs_kv as well as inputs_k or inputs_v. Leave it out.")
            inputs_k = inputs_kv
        decode = self.decode and not isinstance(inputs_k, KVCache)
        cache = self._read_cache() if decode else None
        options = Options(bias, mask, is_causal=is_causal, query_offset=query_offset, score=score)
        given, has_cache = (inputs_q, inputs_k, inputs_v), cache is not None
        call = core.check_call(
            given, options, valid, input_positions, causal_step, decode=decode, has_cache=has_cache
        )
        projected = self._project(call.inputs, call.encoder_kv)
        dtype = core.compute_dtype(self.dtype, projected, call.encoder_kv)
        heads = core.prepare(projected, call, cache, self._transforms(), dtype)

        shape = (self.num_heads,), self.param_dtype
        sinks = self.param("sinks", nn.initializers.zeros, *shape) if self.use_sinks else None
        rng = None
        settings = "deterministic", self.deterministic, deterministic
        if self.dropout_rate and not nn.merge_param(*settings):
            rng = self.make_rng("dropout") if dropout_rng is None else dropout_rng
        options = core.attention_options(self, call, sinks, rng)
        factories = self.qk_attn_weights_einsum_cls, self.attn_weights_value_einsum_cls
        einsums = (None if factory is None else factory() for factory in factories)
        hooks = Hooks(self, sow_weights, sow_stats, *einsums)
        output, cache = core.attend(heads, call, cache, options, hooks)
        if decode:
            if cache is None:  # As in Flax, `init` attends with no cache and stores an empty one.
                cache = core.cache_like(heads["key"], heads["value"], self.cache_options or {})
            self.put_variable(*_CACHE, cache)
        return self._dense(
            features=self.out_features or call.inputs["query"].shape[-1],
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
        inputs, stored = (inputs_k, inputs_v), dict(options, dtype=dtype)
        return core.project_kv(inputs, valid, stored, self._project, self._transforms(), self.dtype)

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
    def _project(self, inputs: core.QKV, encoder_kv: KVCache | None = None) -> core.QKV:
        # The default width is the queries', which `project_kv` lacks, so it reads the parameters.
        lacks_width = self.qkv_features is None and "query" not in inputs
        if lacks_width and self.has_variable("params", "key"):
            head_dim = nn.unbox(self.get_variable("params", "key"))["kernel"].shape[-1]
        else:
            width = self.qkv_features or next(iter(inputs.values())).shape[-1]
            head_dim = layer_checks.head_dim(width, self.num_heads, self.num_kv_heads)
        kv_heads, value_dim = self.num_kv_heads or self.num_heads, self.value_head_dim or head_dim
        layer_checks.encoder_heads(encoder_kv, kv_heads, head_dim, value_dim)
        dense = functools.partial(
            self._dense,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        features = dict(query=(self.num_heads, head_dim), key=(kv_heads, head_dim))
        features["value"] = kv_heads, value_dim
        return {name: dense(name, features=features[name])(x) for name, x in inputs.items()}

    @nn.nowrap
    def _transforms(self) -> core.HeadTransforms:
        norms = dict(query=self.query_norm, key=self.key_norm, value=self.value_norm)
        if self.normalize_qk:
            settings: Any = dict(use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype)
            norms |= {x: nn.LayerNorm(name=f"{x}_ln", **settings) for x in ("query", "key")}
        return core.HeadTransforms(norms, self.rope)

    @nn.nowrap
    def _read_cache(self) -> KVCache | None:
        if self.has_variable("cache", "cached_key"):
            raise ValueError(
                "The collection 'cache' holds cached_key, so Flax's own layer made it. This layer"
                " takes Flax's parameters, but its cache must come from its own init."
            )
        if not self.has_variable(*_CACHE):
            return None
        cache = layer_checks.stored_cache(self.get_variable(*_CACHE))
        layer_checks.same_cache(self.cache_options or {}, cache)
        return cache


class MultiHeadAttention(MultiHeadDotProductAttention):
    """`MultiHeadDotProductAttention`, for checkpoint scopes such as `MultiHeadAttention_0`."""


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
    """`MultiHeadDotProductAttention` with one input, for scopes such as `SelfAttention_0`."""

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
        """Attends within `inputs_q`. `MultiHeadDotProductAttention` describes the arguments."""
        return super().__call__(
            inputs_q,
            mask=mask,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
            **extras,
        )
