"""Trains a small language model on a mesh of data x context devices.

    python examples/context_parallel.py --data 2 --context 4

Each device holds a part of the batch, and a part of each of those sequences. Without that many
accelerators, the CPU plays them. The second half of each sequence repeats the first, so the model
can predict it only from keys that sit on other devices.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import P

import maskattn

VOCABULARY, WIDTH, HEADS, BATCH = 16, 64, 2, 16
LEARNING_RATE = 0.02
TOKENS = P("data", "context")


class Model(nnx.Module):
    """One attention block. It sees a device's tokens only, and the ring does the rest."""

    def __init__(self, length: int, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(length, WIDTH, rngs=rngs)
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), dtype=dtype, rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)
        self.logits = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(positions)
        query, key, value = jnp.unstack(self.qkv(self.norm(x)), axis=2)
        attended = maskattn.ring_attention(
            query, key, value, is_causal=True, axis_name="context", order="zigzag"
        )
        return self.logits(x + self.out(attended))


def make_batch(rng: np.random.Generator, length: int) -> dict[str, np.ndarray]:
    tokens = np.tile(rng.integers(VOCABULARY, size=(BATCH, length // 2)), 2)
    positions = np.broadcast_to(np.arange(length), tokens.shape)
    # Targets are shifted here, while neighbours in the text are still neighbours in the array.
    scored = (positions >= length // 2 - 1) & (positions < length - 1)
    return dict(tokens=tokens, positions=positions, targets=np.roll(tokens, -1, 1), scored=scored)


def train(
    devices: list[jax.Device], data: int, context: int, length: int, steps: int
) -> list[float]:
    """Returns the loss of each step."""
    grid = np.reshape(devices[: data * context], (data, context))
    mesh = jax.sharding.Mesh(grid, ("data", "context"), (jax.sharding.AxisType.Explicit,) * 2)
    dtype = jnp.float32 if devices[0].platform == "cpu" else jnp.bfloat16
    graph, parameters = nnx.split(Model(length, dtype, nnx.Rngs(0)))

    @jax.shard_map(mesh=mesh, in_specs=(P(), TOKENS), out_specs=P())
    def loss(parameters: nnx.State, batch: dict[str, jax.Array]) -> jax.Array:
        logits = nnx.merge(graph, parameters)(batch["tokens"], batch["positions"])
        hits = jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["targets"], VOCABULARY)
        sums = -(hits.sum(-1) * batch["scored"]).sum(), batch["scored"].sum()
        total, count = jax.lax.psum(sums, ("data", "context"))
        return total / count

    @jax.jit
    def step(parameters: nnx.State, squares: nnx.State, batch: dict[str, jax.Array]):
        """One step of RMSProp."""
        value, gradients = jax.value_and_grad(loss)(parameters, batch)
        squares = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g * g, squares, gradients)
        update = lambda p, g, s: p - LEARNING_RATE * g / (jnp.sqrt(s) + 1e-3)
        return jax.tree.map(update, parameters, gradients, squares), squares, value

    state = parameters, jax.tree.map(np.zeros_like, parameters)
    parameters, squares = jax.device_put(state, jax.NamedSharding(mesh, P()))
    rng, losses = np.random.default_rng(0), []
    with jax.set_mesh(mesh):
        for _ in range(steps):
            batch = jax.device_put(maskattn.zigzag(make_batch(rng, length), context), TOKENS)
            parameters, squares, value = step(parameters, squares, batch)
            losses.append(float(value))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=int, default=2, help="devices that split the batch")
    parser.add_argument("--context", type=int, default=4, help="devices that split each sequence")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    parser.add_argument("--steps", type=int, default=100)
    flags = parser.parse_args()
    if min(vars(flags).values()) < 1 or BATCH % flags.data or flags.length % (2 * flags.context):
        parser.error(
            f"all must be positive, --data must divide {BATCH}, and --length must be a multiple "
            "of twice --context"
        )
    count = flags.data * flags.context
    jax.config.update("jax_num_cpu_devices", count)
    devices = jax.devices() if jax.device_count() >= count else jax.devices("cpu")
    print(f"{flags.data} x {flags.context} devices: {devices[0].device_kind}")
    with jax.default_device(devices[0]):
        losses = train(devices, **vars(flags))
    for step in sorted({*range(0, flags.steps, 10), flags.steps - 1}):
        print(f"step {step:4}  loss {losses[step]:.3f}")
    print(f"Guessing gives {np.log(VOCABULARY):.3f}.")


if __name__ == "__main__":
    main()
