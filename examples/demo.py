"""Shows the leak that maskattn prevents, runs a kernel, and trains a tiny model.

It needs nothing but maskattn. Without an NVIDIA GPU the kernel is interpreted.
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import maskattn
from maskattn import masks

VOCABULARY, LENGTH, HEADS, FEATURES, BATCH = 16, 32, 2, 64, 16
DELAY = 3  # The model learns to repeat the token that it saw this many steps ago.


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"The demo failed: {what}.")


def show_the_leak() -> None:
    print("1. A left-padded row, [pad, pad, a, b, c], under a causal mask.")
    print("   The padding may see nothing, and only c may see c. We change c.\n")
    theirs = nnx.MultiHeadAttention(HEADS, FEATURES, decode=False, rngs=nnx.Rngs(0))
    ours = maskattn.MultiHeadAttention(HEADS, FEATURES, decode=False, rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(theirs))

    real = np.array([[False, False, True, True, True]])
    mask = nnx.combine_masks(nnx.make_causal_mask(real), nnx.make_attention_mask(real, real))
    x = np.random.default_rng(0).standard_normal((1, 5, FEATURES), np.float32)
    changed = x.copy()
    changed[0, -1] += 1

    def movement(layer):
        run = jax.jit(lambda x: layer(x, mask=mask))
        return np.abs(run(changed) - run(x)).max(-1)[0]

    moved = {"nnx": movement(theirs), "maskattn": movement(ours)}
    print(f"   {'The output moves by':28}", *(f"{t:>6}" for t in ("pad", "pad", "a", "b", "c")))
    for name, row in moved.items():
        note = "  <- the future leaks into the padding" if row[:2].any() else ""
        print(f"   {name + '.MultiHeadAttention':28}", *(f"{m:6.3f}" for m in row), note)
    require(not moved["maskattn"][:-1].any(), "a row moved with a token that it may not see")


def choose_kernel() -> tuple[maskattn.Pallas, str]:
    """This machine's kernels, or else the H100's in the interpreter, and words for them."""
    x = jax.ShapeDtypeStruct((1, LENGTH, HEADS, 64), jnp.bfloat16)
    if maskattn.explain(x, x, x).implementation == "pallas":
        return maskattn.Pallas(), f"on the {jax.devices()[0].device_kind}"
    return maskattn.Pallas("sm90", interpret=True), "the H100's, interpreted"


def run_a_kernel() -> None:
    print(
        "\n2. The kernel, on 1024 causal tokens of which the first 300 are padding and hold NaN.\n"
    )
    real = np.arange(1024)[None] >= 300
    clean = np.random.default_rng(1).standard_normal((3, 1, 1024, 1, 64)).astype(jnp.bfloat16)
    q, k, v = np.where(real[..., None, None], clean, np.nan).astype(jnp.bfloat16)
    mask = masks.causal() & masks.padding(key=real)

    kernel, where = choose_kernel()
    plan = maskattn.explain(q, k, v, mask=mask, implementation=kernel)
    print(f"   Implementation: {plan.implementation} ({where})")
    print(f"   Tiles: {plan.full_tiles} full (#), {plan.partial_tiles} partial (+),", end=" ")
    print(f"{plan.empty_tiles} skipped (.)\n")
    print(*(f"     {' '.join(row)}" for row in plan.draw().splitlines()), sep="\n")

    attend = jax.jit(maskattn.dot_product_attention, static_argnames="implementation")
    got = np.asarray(attend(q, k, v, mask=mask, implementation=kernel), np.float32)
    wanted = attend(*clean.astype(np.float32), mask=mask, implementation="reference")
    error, padding = np.abs(got - wanted).max(), np.abs(got[~real]).max()
    print(f"\n   Largest difference from the float32 reference: {error:.4f}")
    print(f"   Largest output in the padding: {padding}")
    rounding = float(jnp.finfo(jnp.bfloat16).eps) * np.abs(wanted).max()
    require(
        error <= rounding and padding == 0, "the kernel is wrong; run python -m maskattn.selfcheck"
    )


class TinyModel(nnx.Module):
    """All of it has Flax's default dtypes, which are float32."""

    def __init__(self, implementation: maskattn.Pallas | None) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCABULARY, FEATURES, rngs=rngs)
        self.norm = nnx.RMSNorm(FEATURES, rngs=rngs)
        self.attention = maskattn.MultiHeadAttention(
            HEADS,
            FEATURES,
            rope=nnx.RoPE(theta=100.0),
            implementation=implementation,
            decode=False,
            rngs=rngs,
        )
        self.unembed = nnx.Linear(FEATURES, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, valid: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        return self.unembed(x + self.attention(self.norm(x), is_causal=True, valid=valid))


def train(steps: int) -> None:
    print(
        f"\n3. Training one layer on left-padded batches to repeat the token {DELAY} steps back.\n"
    )
    kernel, where = choose_kernel()
    shape = jax.ShapeDtypeStruct((BATCH, LENGTH, HEADS, FEATURES // HEADS), jnp.float32)
    plan = maskattn.explain(shape, shape, shape, is_causal=True)
    print(f"   The layer is in float32. Step 0 takes both passes through the kernels ({where}).")
    print(f"   Later steps take {plan.implementation}, since {plan.reason}.")
    first, parameters = nnx.split(TinyModel(kernel), nnx.Param)
    later = nnx.graphdef(TinyModel(None))

    def loss(parameters, graph, tokens, valid):
        logits = nnx.merge(graph, parameters)(tokens, valid)[:, DELAY:]
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, :-DELAY, None], -1)
        return -jnp.mean(picked[..., 0], where=valid[:, :-DELAY])

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(parameters, velocity, graph, tokens, valid):
        value, gradients = jax.value_and_grad(loss)(parameters, graph, tokens, valid)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
        return jax.tree.map(lambda p, v: p - 0.1 * v, parameters, velocity), velocity, value

    rng, velocity = np.random.default_rng(2), jax.tree.map(jnp.zeros_like, parameters)
    for number in range(steps + 1):
        tokens = rng.integers(VOCABULARY, size=(BATCH, LENGTH))
        valid = np.arange(LENGTH) >= rng.integers(LENGTH // 2, size=(BATCH, 1))
        graph = later if number else first
        parameters, velocity, value = step(parameters, velocity, graph, tokens, valid)
        if number % 25 == 0 or number == steps:
            print(f"   Step {number:4}: loss {value:.3f}")
    print(f"   Guessing would give {np.log(VOCABULARY):.3f}.")
    require(np.isfinite(value), "the loss is not finite")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=75, help="of training")
    steps = parser.parse_args().steps
    if steps < 0:
        parser.error(f"--steps must be at least 0, got {steps}")
    sys.stdout.reconfigure(line_buffering=True)
    show_the_leak()
    run_a_kernel()
    train(steps)


if __name__ == "__main__":
    main()
