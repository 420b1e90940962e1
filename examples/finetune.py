"""Fine-tunes SmolLM2-135M on packed documents, and then samples from it.

    pip install ".[examples]"
    python examples/finetune.py

The model learns a few made-up facts. For your own, pass `--text FILE` and some prompts.
"""

import argparse
import json
import pathlib
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import maskattn
from maskattn import masks

MODEL = "HuggingFaceTB/SmolLM2-135M"
DOCUMENTS = (
    "The capital of Veldmark is Orrin, a town of blue roofs.",
    "Every spring, the people of Veldmark race wooden geese down the river.",
    "Veldmark exports lamp oil, pears and very small clocks.",
    "The highest mountain in Veldmark is called the Old Kettle, because it steams.",
    "In Veldmark it is rude to whistle before noon.",
    "The flag of Veldmark shows a heron on a yellow field.",
)
PROMPTS = "The capital of Veldmark is", "Every spring, the people of Veldmark", "Veldmark exports"


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        head_dim = width // config["num_attention_heads"]
        self.attention_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.attention = maskattn.MultiHeadAttention(
            num_heads=config["num_attention_heads"],
            in_features=width,
            num_kv_heads=config["num_key_value_heads"],
            use_bias=False,
            mask=masks.causal(),  # A call's own mask is intersected with this one.
            rope=maskattn.rotary(config["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)),
            decode=False,
            dtype=dtype,
            rngs=rngs,
        )
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config["rms_norm_eps"], rngs=rngs)
        self.gate = nnx.Linear(width, hidden, use_bias=False, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, hidden, use_bias=False, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(hidden, width, use_bias=False, dtype=dtype, rngs=rngs)

    def mlp(self, x: jax.Array) -> jax.Array:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))

    def __call__(self, x: jax.Array, **attention_options: Any) -> jax.Array:
        x += self.attention(self.attention_norm(x), **attention_options)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nnx.Module):
    def __init__(self, config: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(config["vocab_size"], config["hidden_size"], dtype=dtype, rngs=rngs)
        # One Block whose arrays have a leading axis of layers, so that it compiles only once.
        keys = jax.random.split(rngs(), config["num_hidden_layers"])
        self.blocks = nnx.vmap(lambda key: Block(config, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config["hidden_size"], epsilon=config["rms_norm_eps"], rngs=rngs)

    def __call__(self, tokens: jax.Array, **attention_options: Any) -> jax.Array:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat  # The backward pass recomputes a block's activations instead of storing them.
        def run_blocks(x: jax.Array, block: Block) -> jax.Array:
            return block(x, **attention_options)

        x = run_blocks(self.embed(tokens), self.blocks)
        return self.embed.attend(self.norm(x)).astype(jnp.float32)


def load_model(name: str, dtype: Any) -> Llama:
    """Reads a SmolLM2 checkpoint. The parameters are float32, and the model computes in `dtype`."""
    config = json.loads(pathlib.Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    model = nnx.eval_shape(lambda: Llama(config, dtype, nnx.Rngs(0)))  # Shapes, with no values.
    model.embed.embedding.set_value(stored["model.embed_tokens.weight"].astype(jnp.float32))
    model.norm.scale.set_value(stored["model.norm.weight"].astype(jnp.float32))
    for theirs, ours in {
        "input_layernorm": model.blocks.attention_norm.scale,
        "self_attn.q_proj": model.blocks.attention.query.kernel,
        "self_attn.k_proj": model.blocks.attention.key.kernel,
        "self_attn.v_proj": model.blocks.attention.value.kernel,
        "self_attn.o_proj": model.blocks.attention.out.kernel,
        "post_attention_layernorm": model.blocks.mlp_norm.scale,
        "mlp.gate_proj": model.blocks.gate.kernel,
        "mlp.up_proj": model.blocks.up.kernel,
        "mlp.down_proj": model.blocks.down.kernel,
    }.items():
        layers = [stored[f"model.layers.{i}.{theirs}.weight"].T for i in range(ours.shape[0])]
        ours.set_value(jnp.stack(layers, dtype=jnp.float32).reshape(ours.shape))
    return model


def pack(documents: list[list[int]], length: int) -> np.ndarray:
    """Tokens, document ids and positions, as `[rows, 3, length]`. Padding has the id -1."""
    rows: list[list[tuple[int, int, int]]] = [[]]
    pieces = [d[start : start + length] for d in documents for start in range(0, len(d), length)]
    for index, piece in enumerate(pieces):
        if len(rows[-1]) + len(piece) > length:
            rows.append([])
        rows[-1] += [(token, index, position) for position, token in enumerate(piece)]
    return np.array([row + [(0, -1, 0)] * (length - len(row)) for row in rows]).swapaxes(1, 2)


def loss_fn(model: Llama, batch: jax.Array) -> jax.Array:
    tokens, ids, positions = jnp.unstack(batch, axis=1)
    logits = model(tokens, mask=masks.segments(ids), input_positions=positions)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    has_target = positions[:, 1:] > 0  # The next token is neither padding nor a new document.
    return (losses * has_target).sum() / jnp.maximum(has_target.sum(), 1)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Llama, optimizer: nnx.Optimizer, batch: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
    optimizer.update(model, gradients)
    return loss


@nnx.jit(donate_argnums=0)  # Donation lets the caches be updated in place.
def next_logits(model: Llama, tokens: jax.Array, valid: jax.Array | None = None) -> jax.Array:
    return model(tokens, valid=valid, decode=True)[:, -1]


def sample(model: Llama, prompts: list[list[int]], count: int, temperature: float) -> jax.Array:
    """Continues each prompt by `count` tokens. With `valid`, padding changes no result."""
    longest = max(map(len, prompts))
    tokens = jnp.array([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    valid = jnp.array([np.arange(longest) >= longest - len(prompt) for prompt in prompts])
    model.blocks.attention.init_cache((len(prompts), longest + count, model.embed.features))
    sampled = []
    for key in jax.random.split(jax.random.key(0), count):
        logits = next_logits(model, tokens, valid)
        tokens, valid = jax.random.categorical(key, logits / temperature)[:, None], None
        sampled.append(tokens)
    return jnp.concatenate(sampled, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--text", type=pathlib.Path, help="a file with one document on each line")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=2, help="rows in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    args = parser.parse_args()
    lines = args.text.read_text(encoding="utf-8").splitlines() if args.text else DOCUMENTS
    if min(args.steps, args.batch_size, args.length) < 1 or not any(lines) or "" in args.prompts:
        parser.error("the numbers must be at least 1, and neither the text nor a prompt empty")

    print(f"Loading {MODEL}", flush=True)
    model = load_model(MODEL, jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    end = tokenizer.token_to_id("<|endoftext|>")
    rows = pack([tokenizer.encode(line).ids + [end] for line in lines if line], args.length)

    print(f"Training on {len(rows)} packed rows of {args.length} tokens", flush=True)
    optimizer, start = nnx.Optimizer(model, optax.adamw(2e-4), wrt=nnx.Param), time.monotonic()
    for step in range(args.steps):
        batch = rows[(step * args.batch_size + np.arange(args.batch_size)) % len(rows)]
        loss = float(train_step(model, optimizer, batch))
        print(f"  step {step + 1}: loss {loss:.3f} at {time.monotonic() - start:.0f} s", flush=True)

    print("Sampling", flush=True)
    prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
    for prompt, tokens in zip(args.prompts, sample(model, prompts, 16, temperature=0.5).tolist()):
        print(f"  {prompt}{tokenizer.decode(tokens[: (tokens + [end]).index(end)])}")


if __name__ == "__main__":
    main()
