"""Ring attention: a backend for sequences that are sharded over devices.

It takes one device's Q, K and V, and side inputs that have that device's queries and all keys.

    for step in range(devices):
        start sending K and V to the next device
        merge attention(Q, K, V) into the result by its lse, unless all its pairs are masked

If different mesh axes shard the queries and the keys, K and V do not move, and a `psum` merges.

All that a step sends is packed into one *message*. XLA keeps one collective in flight, so of
several transfers only one would overlap the kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._base.arrays import Index, pad_to, round_up
from maskattn._base.records import map_axis, maybe
from maskattn._math.merge import RunningMerge
from maskattn._problem import subproblems
from maskattn._problem.backend import Gradients, JvpBackend, JvpInputs, VjpInputs, WantedGradients
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._sharding.layout import Axes
from maskattn._sharding.manual import untyped

type _KV = tuple[jax.Array, jax.Array]  # K and V, their tangents, or their gradients.


@dataclasses.dataclass(frozen=True)
class RingBackend:
    """Gradients are this device's alone: the caller sums those of replicated arrays."""

    backend: JvpBackend
    mesh_axes: Axes  # Every axis of the mesh, in its order.
    query_axes: Axes
    key_axes: Axes
    zigzag: bool = False

    def forward(self, problem: Problem) -> AttentionResults:
        kv = problem.source.key, problem.source.value
        if not self.key_axes:
            return self.backend.forward(self._subproblem(problem, 0, kv))

        def attend(step: Index, kv: _KV, merged: RunningMerge) -> RunningMerge:
            return subproblems.merge_in(self.backend, self._subproblem(problem, step, kv), merged)

        def send_and_attend(step: jax.Array, carry: tuple[jax.Array, RunningMerge]) -> tuple:
            message, merged = carry
            return self._send(message), attend(step, _unpack(message, kv), merged)

        merged = subproblems.start_merge(problem)
        if last := self._steps - 1:  # The last step has nothing to send.
            message, merged = lax.fori_loop(0, last, send_and_attend, (_pack(kv), merged))
            kv = _unpack(message, kv)
        merged = attend(last, kv, merged)
        merged = merged if self._is_ring else self._merge_over_devices(merged)
        # If every step was skipped, no backend has set a failed sequence to NaN.
        return problem.fill_failed(subproblems.finish_merge(problem, merged))

    def tangent(self, problem: Problem, inputs: JvpInputs) -> AttentionResults:
        def attend(step: Index, kv: _KV, d_kv: _KV | None) -> AttentionResults:
            keys = self._tokens(self.key_axes, problem.keys, step)
            source = maybe(lambda d_kv: problem.source.with_storage(*d_kv), d_kv)
            terms = inputs.terms if keys is None else map_axis(keys.take, "s", inputs.terms)
            local = dataclasses.replace(inputs, source=source, terms=terms)
            return self.backend.tangent(self._subproblem(problem, step, kv), local)

        def send_and_attend(step: jax.Array, carry: tuple[Any, AttentionResults]) -> tuple:
            kvs = jax.tree.map(self._send, carry[0])
            return kvs, jax.tree.map(jnp.add, carry[1], attend(step, *kvs))

        kv_of = lambda source: (source.key, source.value)
        kvs = kv_of(problem.source), maybe(kv_of, inputs.source)
        sums = attend(0, *kvs)
        if self.key_axes and self._is_ring:
            return lax.fori_loop(1, self._steps, send_and_attend, (kvs, sums))[1]
        return untyped(lax.psum(sums, self.key_axes))

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        kv, wide = (problem.source.key, problem.source.value), problem.score_dtype
        if not self.key_axes:
            return self.backend.backward(self._subproblem(problem, 0, kv), inputs, wanted)
        without_kv = lambda x: dataclasses.replace(x, key=None, value=None)
        types, axes = wanted.types(problem, inputs.batch), without_kv(wanted.axes(problem))
        zero_dkv = jnp.zeros_like(types.key), jnp.zeros_like(types.value)

        def backward_step(step: Index, kv: _KV, sums: Gradients) -> tuple[_KV, Gradients]:
            """Returns dK and dV, and adds the other gradients to `sums`."""
            local = self._subproblem(problem, step, kv)
            keys: Any = self._tokens(self.key_axes, problem.keys, step)

            def run(carry: tuple[_KV, Gradients]) -> tuple[_KV, Gradients]:
                new = self.backend.backward(local, inputs, wanted)
                sums = subproblems.add_along(carry[1], without_kv(new), axes, "s", keys)
                return (new.key, new.value), sums

            return subproblems.skip_if_masked(local, run, (zero_dkv, sums))

        def zeros(x: jax.Array, axes: str) -> jax.Array:
            # An entry that belongs to one key is written by one step, so it needs no wider dtype.
            return jnp.zeros(x.shape, x.dtype if axes[-1] == "s" and x.shape[-1] > 1 else wide)

        sums = jax.tree.map(zeros, without_kv(types), axes)
        if self._steps > 1:
            (dk, dv), sums = self._backward_ring(backward_step, kv, zero_dkv, sums)
        else:
            (dk, dv), sums = backward_step(0, kv, sums)
        gradients = dataclasses.replace(sums, key=dk, value=dv)
        return jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, types)

    def for_reference(self, problem: Problem) -> tuple[Problem, lax.PrecisionLike]:
        def gather(x: jax.Array) -> jax.Array:
            axis = x.ndim - 3
            shards = lax.all_gather(x, self.key_axes, axis=axis)
            if self.zigzag:
                early, late = jnp.split(shards, 2, axis + 1)
                shards = jnp.concatenate([early, jnp.flip(late, axis)], axis)
            return lax.collapse(shards, axis, axis + 2)

        source, count = problem.source, lax.axis_size(self.query_axes)
        if self.key_axes:
            source = source.with_storage(gather(source.key), gather(source.value))
        queries = TokenRuns.of(lax.axis_index(self.query_axes), count, problem.queries, self.zigzag)
        gathered = subproblems.at_tokens(dataclasses.replace(problem, source=source), queries, None)
        return self.backend.for_reference(gathered)

    def _backward_ring(
        self, backward_step: Callable, kv: _KV, zero_dkv: _KV, sums: Gradients
    ) -> tuple[_KV, Gradients]:
        """Runs every step, after which dK and dV are back on the device that owns K and V.

        dK and dV follow K and V one step behind, so that their transfer also overlaps the kernel.
        The message has the gradients' wide dtype, and carries K and V bitcast to that dtype.
        """
        dtype, wide = kv[0].dtype, sums.query.dtype
        multiple = wide.itemsize // dtype.itemsize
        key, value = (pad_to(x, -1, round_up(x.shape[-1], multiple)).view(wide) for x in kv)
        kv_width = _pack((key, value)).shape[-1]

        def send_and_run(step: jax.Array, carry: tuple[jax.Array, Gradients]) -> tuple:
            message, sums = carry
            received, bits = self._send(message), _unpack(message, (key, value))
            local_kv = jax.tree.map(lambda x, y: x.view(dtype)[..., : y.shape[-1]], bits, kv)
            dkv, sums = backward_step(step, local_kv, sums)
            dkv_sum = received[..., kv_width:] + _pack(dkv).astype(wide)
            return jnp.concatenate([received[..., :kv_width], dkv_sum], -1), sums

        message = jnp.concatenate([_pack((key, value)), _pack(zero_dkv).astype(wide)], -1)
        message, sums = lax.fori_loop(0, self._steps, send_and_run, (message, sums))
        return _unpack(self._send(message[..., kv_width:].astype(dtype)), zero_dkv), sums

    @property
    def _is_ring(self) -> bool:
        return self.key_axes == self.query_axes

    @property
    def _steps(self) -> int:
        return lax.axis_size(self.key_axes) if self._is_ring else 1

    def _send(self, message: jax.Array) -> jax.Array:
        """Sends to the next device, and returns what the previous device sent."""
        # `ppermute` numbers devices in the order of the mesh's axes, whatever the ring's order is.
        axes = tuple(name for name in self.mesh_axes if name in self.key_axes)
        numbers = np.arange(self._steps).reshape([lax.axis_size(name) for name in axes])
        ring = numbers.transpose([axes.index(name) for name in self.key_axes]).ravel().tolist()
        return untyped(lax.ppermute(message, axes, list(zip(ring, ring[1:] + ring[:1]))))

    def _tokens(self, axes: Axes, length: int, step: Index = 0) -> TokenRuns | None:
        """The tokens that this device holds at `step`, or None if it holds all."""
        if not axes:
            return None
        owner = (untyped(lax.axis_index(axes)) - jnp.int32(step)) % lax.axis_size(axes)
        return TokenRuns.of(owner, lax.axis_size(axes), length, self.zigzag)

    def _subproblem(self, problem: Problem, step: Index, kv: _KV) -> Problem:
        queries = self._tokens(self.query_axes, problem.queries)
        keys = self._tokens(self.key_axes, problem.keys, step)
        problem = dataclasses.replace(problem, source=problem.source.with_storage(*kv))
        return subproblems.at_tokens(problem, queries, keys)

    def _merge_over_devices(self, merged: RunningMerge) -> RunningMerge:
        local = merged.relative_to(untyped(lax.pmax(merged.softmax.row_max, self.key_axes)))
        sums = local.softmax.row_sum, local.accumulator, local.inexact_sum
        row_sum, accumulator, inexact_sum = untyped(lax.psum(sums, self.key_axes))
        max_logit = untyped(lax.pmax(merged.max_logit, self.key_axes))
        softmax = dataclasses.replace(local.softmax, row_sum=row_sum)
        return RunningMerge(softmax, accumulator, inexact_sum, max_logit)


def _pack(kv: _KV) -> jax.Array:
    """One message, `[token, head, -1]`. The batch axes of the two arrays may differ."""
    flat = [jnp.moveaxis(x, (-3, -2), (0, 1)).reshape(*x.shape[-3:-1], -1) for x in kv]
    return jnp.concatenate(flat, -1)


def _unpack(message: jax.Array, like: _KV) -> _KV:
    def restore(flat: jax.Array, x: jax.Array) -> jax.Array:
        *batch, tokens, heads, features = x.shape
        return jnp.moveaxis(flat.reshape(tokens, heads, *batch, features), (0, 1), (-3, -2))

    width = like[0].size // (message.shape[0] * message.shape[1])
    stop = width + like[1].size // (message.shape[0] * message.shape[1])
    return restore(message[..., :width], like[0]), restore(message[..., width:stop], like[1])
