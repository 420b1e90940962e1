"""Writes down what a release stores and accepts, for the tests beside it to hold later ones to.

Run it once for a release, with that release's package on the path. Version 0.1 is commit e846d7c:

    git worktree add ../release e846d7c
    PYTHONPATH=../release JAX_PLATFORMS=cpu python tests/compatibility/release.py 0.1

It uses public names only, so the tests can call the same functions on today's package.
"""

import argparse
import contextlib
import functools
import importlib
import inspect
import json
import pathlib
import pickle
import re
import runpy
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import linen, nnx, serialization

import maskattn

FOLDER = pathlib.Path(__file__).parent
BATCH, PROMPT, CAPACITY, HEADS, HEAD_SIZE = 2, 5, 8, 2, 4
FEATURES = HEADS * HEAD_SIZE
CACHES = {
    "dense": dict(dtype=jnp.bfloat16),
    "rolling": dict(dtype=jnp.float32, window=3),
    "fp8": dict(dtype=jnp.float8_e4m3fn, key_scale=0.25, value_scale=0.5),
}
NAMES = [f"{holder}_{kind}" for holder in ("cache", "nnx", "linen") for kind in CACHES]
VALID = np.arange(PROMPT) >= np.array([[0], [2]])  # The second prompt is padded on the left.


def numbers(*shape):
    """From a formula, since the stream of a random generator may change."""
    return np.sin(np.arange(1, np.prod(shape) + 1) ** 2 % 101).reshape(shape).astype(np.float32)


TOKENS = numbers(BATCH, PROMPT + 1, FEATURES)


def fresh(name):
    """An empty cache, an NNX layer that has one, or a Linen layer and its variables."""
    holder, kind = name.split("_")
    options, shape = CACHES[kind], (BATCH, CAPACITY, FEATURES)
    if holder == "cache":
        return maskattn.KVCache.create(BATCH, CAPACITY, HEADS, HEAD_SIZE, **options)
    settings = dict(num_kv_heads=1, use_sinks=True, softcap=5.0, decode=True)
    settings["kernel_init"] = linen.initializers.ones  # No pickle can hold Flax's default.
    if kind == "dense":
        kernels = maskattn.Pallas("sm90", interpret=True)
        settings |= dict(dtype=jnp.bfloat16, implementation=kernels if holder == "nnx" else "xla")
    if holder == "nnx":
        layer = maskattn.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(0), **settings)
        layer.init_cache(shape, **options)
        return layer
    layer = maskattn.linen.MultiHeadDotProductAttention(HEADS, cache_options=options, **settings)
    return layer, jax.jit(layer.init)(jax.random.key(0), jnp.zeros(shape))


def state(holder):
    """What a user would put in a checkpoint."""
    if isinstance(holder, nnx.Module):
        return nnx.to_pure_dict(nnx.state(holder))
    return holder[1] if isinstance(holder, tuple) else holder


def with_state(holder, new):
    if isinstance(holder, nnx.Module):
        nnx.update(holder, new)
        return holder
    return (holder[0], new) if isinstance(holder, tuple) else new


def arrays(holder):
    """Every stored array, by its path."""
    leaves = jax.tree.leaves_with_path(state(holder))
    return {jax.tree_util.keystr(at, simple=True, separator="/"): np.asarray(x) for at, x in leaves}


@jax.jit
def _step_cache(cache, x, valid):
    x = x.reshape(BATCH, -1, HEADS, HEAD_SIZE)
    x = x if cache.key_scale is not None else x.astype(cache.key.dtype)
    cache = cache.append(x, x[..., ::-1], valid=valid)
    return cache.attend(x[:, -1:]), cache


@nnx.jit
def _step_nnx(layer, x, valid):
    return layer(x, valid=valid)


@functools.partial(jax.jit, static_argnums=0)
def _step_linen(layer, variables, x, valid):
    return layer.apply(variables, x, valid=valid, mutable=True)


def step(holder, x, valid=None):
    """The output of a step of decoding, and the holder after it."""
    if isinstance(holder, nnx.Module):
        return _step_nnx(holder, x, valid), holder
    if isinstance(holder, tuple):
        output, variables = _step_linen(*holder, x, valid)
        return output, (holder[0], variables)
    return _step_cache(holder, x, valid)


def _after_a_prompt(name):
    holder = fresh(name)
    fill = functools.partial(jax.tree.map, lambda x: jnp.asarray(numbers(*x.shape) / 2))
    if isinstance(holder, nnx.Module):
        nnx.update(holder, fill(nnx.state(holder, nnx.Param)))
    elif isinstance(holder, tuple):
        holder[1]["params"] = fill(holder[1]["params"])
    return step(holder, TOKENS[:, :PROMPT], VALID)[1]


def public(module=maskattn):
    """Every public function and class, by its full name."""
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from public(value)
        elif callable(value):
            yield f"{module.__name__}.{name}", value


def signatures():
    """For each public function and each method that we define: `[name, kind, default]`s."""
    functions = dict(public())
    x = jax.ShapeDtypeStruct((1, 1, 1), jnp.float32)
    classes = {**functions, "explanation": type(maskattn.explain(x, x, x))}
    for owner, cls in classes.items():
        for name, method in inspect.getmembers(cls, callable) if inspect.isclass(cls) else ():
            is_ours = (getattr(method, "__module__", None) or "").startswith("maskattn")
            if is_ours and (name == "__call__" or not name.startswith("_")):
                functions[f"{owner}.{name}"] = method
    functions["maskattn.MultiHeadAttention"] = maskattn.MultiHeadAttention.__init__

    def describe(p):
        is_plain = isinstance(p.default, bool | int | float | str | tuple | type | None)
        default = repr(p.default) if is_plain else "an object"
        return [p.name, p.kind.name, None if p.default is p.empty else default]

    parameters = {name: inspect.signature(fn).parameters for name, fn in functions.items()}
    return {name: list(map(describe, found.values())) for name, found in parameters.items()}


def forwarded_keywords():
    """For each function with `**keywords`, those that it takes of the function it hands them to."""
    q, x = jnp.zeros((1, 2, 1, 4)), jnp.zeros((1, 2, 4))
    cache = maskattn.KVCache.create(1, 2, 1, 4)
    make = functools.partial(maskattn.MultiHeadAttention, 1, 4)
    layer = maskattn.linen.SelfAttention(1, implementation="reference")
    ring = functools.partial(maskattn.ring_attention, axis_name="x")
    mesh = jax.sharding.AbstractMesh((1,), ("x",))

    def in_a_ring(**keywords):
        run = lambda q: ring(q, q, q, **keywords)
        return jax.shard_map(run, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x"))(q)

    def init_cache(**keywords):
        make(rngs=nnx.Rngs(0)).init_cache(x.shape, **keywords)

    traced = lambda fn: lambda **keywords: jax.eval_shape(lambda: [fn(**keywords), 0][1])
    attention, linen_call = maskattn.dot_product_attention, super(type(layer), layer).__call__
    calls = {
        "KVCache.attend": (traced(functools.partial(cache.attend, q)), attention),
        "ring_attention": (traced(in_a_ring), attention),
        "explain": (functools.partial(maskattn.explain, q, q, q), attention),
        "MultiHeadAttention": (
            traced(lambda **keywords: make(rngs=nnx.Rngs(0), **keywords)),
            nnx.MultiHeadAttention.__init__,
        ),
        "init_cache": (traced(init_cache), maskattn.KVCache.create),
        "SelfAttention": (traced(functools.partial(layer.init, jax.random.key(0), x)), linen_call),
    }
    defaults = lambda fn: {
        name: p.default
        for name, p in inspect.signature(fn).parameters.items()
        if p.default is not p.empty
    }
    return {name: (call, defaults(callee)) for name, (call, callee) in calls.items()}


def _taken(call, defaults):
    for name, default in defaults.items():
        with contextlib.suppress(TypeError, ValueError):
            call(**{name: default})
            yield name


def self_check():
    """The command's documented flags, with their counts and choices, and the checks' names."""
    # `patch.dict` would unload what is first imported under it, and Pallas cannot load twice.
    importlib.import_module("maskattn.selfcheck")
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit), mock.patch.dict(sys.modules):
            sys.modules.pop("maskattn.selfcheck", None)
            runpy.run_module("maskattn.selfcheck", run_name="__main__")
    actions = [x for x in parse.call_args.args[0]._actions if x.help != argparse.SUPPRESS]
    (checks,) = (x for x in actions if not x.option_strings)
    flags = {
        flag: dict(count=x.nargs, type=x.type and x.type.__name__, choices=list(x.choices or ()))
        for x in actions
        for flag in x.option_strings
    }
    return dict(flags=flags, checks=re.search("of (.*);", checks.help)[1].split(", "))


def write(version):
    folder = (FOLDER / version).resolve()
    folder.mkdir()
    holders = {name: _after_a_prompt(name) for name in NAMES}
    states = {name: state(holder) for name, holder in holders.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", states)
    (folder / "orbax/commit_success.txt").write_text("")  # It names the writer's own folder.
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(states))
    (folder / "holders.pickle").write_bytes(pickle.dumps(holders))

    expected = {name: dict(arrays=arrays(holder)) for name, holder in holders.items()}
    for name, holder in holders.items():
        expected[name]["next_output"] = np.asarray(step(holder, TOKENS[:, PROMPT:])[0])
    (folder / "expected.msgpack").write_bytes(serialization.msgpack_serialize(expected))

    forwarded = {name: list(_taken(*found)) for name, found in forwarded_keywords().items()}
    interface = dict(signatures=signatures(), forwarded=forwarded, self_check=self_check())
    sections = (
        f' "{title}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(x)}' for name, x in section.items())
        + "\n }"
        for title, section in interface.items()
    )
    (folder / "interface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    write(*sys.argv[1:])
