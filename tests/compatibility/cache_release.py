"""Stores quantised caches, and caches with padding between real tokens, as commit f21ba0c did.

That is the last commit whose quantised caches had a default scale of 1, and whose rolling caches
gave such padding a slot. The files were written once, with its package on the path:

    git worktree add ../release f21ba0c
    PYTHONPATH=../release JAX_PLATFORMS=cpu python tests/compatibility/cache_release.py

It uses public names only, so the tests can call the same functions on today's package.
"""

import functools
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import linen, nnx, serialization

import maskattn
from tests.compatibility import release

FOLDER = pathlib.Path(__file__).parent / "f21ba0c"
BATCH, PROMPT, HEADS, HEAD_SIZE = 3, 7, 2, 4
FEATURES = HEADS * HEAD_SIZE
# No padding, left padding, and holes.
VALID = np.array([[1, 1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0, 1]], bool)

DTYPES = dict(int8=jnp.int8, fp8=jnp.float8_e4m3fn, float32=jnp.float32)
SCALES = dict(scaled=dict(key_scale=0.125, value_scale=0.25), unscaled={})
LAYOUTS = dict(dense=dict(capacity=10), rolling=dict(capacity=5, window=3))
_STORAGE = "int8_scaled", "int8_unscaled", "fp8_scaled", "fp8_unscaled", "float32_unscaled"
_IN_LAYERS = dict(
    nnx=("int8_unscaled_dense", "fp8_unscaled_rolling", "int8_scaled_rolling", "fp8_scaled_dense"),
    linen=(
        "int8_unscaled_rolling",
        "fp8_unscaled_dense",
        "int8_scaled_dense",
        "fp8_scaled_rolling",
    ),
)
NAMES = [f"cache_{kind}_{layout}" for kind in _STORAGE for layout in LAYOUTS]
NAMES += [f"{layer}_{kind}" for layer, kinds in _IN_LAYERS.items() for kind in kinds]

TOKENS = 3 * release.numbers(BATCH, PROMPT + 1, FEATURES)


def fresh(name, **changes):
    """An empty cache, an NNX layer that has one, or a Linen layer and its variables."""
    holder, dtype, scales, layout = name.split("_")
    options = dict(dtype=DTYPES[dtype], **SCALES[scales], **LAYOUTS[layout]) | changes
    if holder == "cache":
        return maskattn.KVCache.create(BATCH, num_kv_heads=HEADS, head_dim=HEAD_SIZE, **options)
    # No pickle can hold Flax's default initialiser.
    settings, shape = dict(decode=True, kernel_init=linen.initializers.ones), (BATCH, 1, FEATURES)
    if holder == "nnx":
        layer = maskattn.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0), **settings)
        layer.init_cache(shape, **options)
        return layer
    layer = maskattn.linen.MultiHeadDotProductAttention(HEADS, cache_options=options, **settings)
    return layer, jax.jit(layer.init)(jax.random.key(0), jnp.zeros(shape))


@jax.jit
def _step_cache(cache, x, valid):
    x = x.reshape(BATCH, -1, HEADS, HEAD_SIZE)
    cache = cache.append(x, x[..., ::-1], valid=valid)
    return cache.attend(x[:, -1:] / 4), cache


def step(holder, x, valid=None):
    """The output of a step of decoding, and the holder after it."""
    return (_step_cache if isinstance(holder, maskattn.KVCache) else release.step)(holder, x, valid)


def _after_a_prompt(name, tokens, valid):
    holder = fresh(name)
    fill = functools.partial(jax.tree.map, lambda x: jnp.asarray(release.numbers(*x.shape) / 4))
    if isinstance(holder, nnx.Module):
        nnx.update(holder, fill(nnx.state(holder, nnx.Param)))
    elif isinstance(holder, tuple):
        holder[1]["params"] = fill(holder[1]["params"])
    return step(holder, tokens, valid)[1]


def write():
    FOLDER.mkdir()
    prompt, last = TOKENS[:, :PROMPT], TOKENS[:, PROMPT:]
    holders = {name: _after_a_prompt(name, prompt, VALID) for name in NAMES}
    states = {name: release.state(holder) for name, holder in holders.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(FOLDER.resolve() / "orbax", states)
    (FOLDER / "orbax/commit_success.txt").write_text("")  # It names the writer's own folder.
    (FOLDER / "flax.msgpack").write_bytes(serialization.to_bytes(states))
    (FOLDER / "holders.pickle").write_bytes(pickle.dumps(holders))

    # The next token's output, and what it is when the same prompts have no holes.
    order = np.argsort(VALID, -1, kind="stable")
    closed = np.take_along_axis(prompt, order[..., None], 1), np.sort(VALID, -1)
    expected = {
        name: dict(
            next_output=np.asarray(step(holder, last)[0]),
            without_holes=np.asarray(step(_after_a_prompt(name, *closed), last)[0]),
        )
        for name, holder in holders.items()
    }
    (FOLDER / "expected.msgpack").write_bytes(serialization.msgpack_serialize(expected))


if __name__ == "__main__":
    write()
