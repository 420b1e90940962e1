"""Streams SmolLM2's answers to a batch of prompts, and checks them against `transformers`.

    pip install ".[examples]"
    python examples/generate.py "What is the capital of France?" "Write a short poem."

The prompts are prefilled in one padded step, and each later token is one call of one compiled
step, which updates the caches in place. In float32 the greedy tokens are those of `transformers`.
"""

import argparse
import functools
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

import maskattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Write a short poem about the rain.",
    "My bread comes out dense and flat, though I follow the recipe. Give me one likely reason.",
)


def rope(x: jax.Array, positions: jax.Array, *, theta: float) -> jax.Array:
    """Llama's rotary embedding, which pairs feature `d` with feature `d + D / 2`."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nnx.Module):
    def __init__(self, config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        norm = functools.partial(nnx.RMSNorm, width, epsilon=config.rms_norm_eps, dtype=dtype)
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.attention_norm, self.mlp_norm = norm(rngs=rngs), norm(rngs=rngs)
        self.attention = maskattn.MultiHeadAttention(
            config.num_attention_heads,
            width,
            num_kv_heads=config.num_key_value_heads,
            rope=functools.partial(rope, theta=config.rope_parameters["rope_theta"]),
            use_bias=False,
            decode=True,
            dtype=dtype,
            rngs=rngs,
        )
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def __call__(self, x: jax.Array, valid: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), valid=valid)
        y = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y))


class Llama(nnx.Module):
    def __init__(self, config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.embed = nnx.Embed(config.vocab_size, width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(Block(config, dtype, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array, valid: jax.Array) -> jax.Array:
        """The logits that follow each sequence's last real token."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, valid)
        last = jnp.argmax(jnp.cumsum(valid, -1), -1)
        return self.embed.attend(self.norm(x[jnp.arange(len(x)), last]))


def load_model(config: Any, dtype: jnp.dtype) -> Llama:
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    width = config.hidden_size
    head_dim = width // config.num_attention_heads

    def weight(name: str) -> jax.Array:
        return stored[f"model.{name}.weight"].astype(dtype)

    def block(name: str) -> dict[str, Any]:
        attention = {
            ours: dict(kernel=weight(f"{name}.self_attn.{theirs}").T.reshape(shape))
            for ours, theirs, shape in (
                ("query", "q_proj", (width, -1, head_dim)),
                ("key", "k_proj", (width, -1, head_dim)),
                ("value", "v_proj", (width, -1, head_dim)),
                ("out", "o_proj", (-1, head_dim, width)),
            )
        }
        return dict(
            {n: dict(kernel=weight(f"{name}.mlp.{n}_proj").T) for n in ("gate", "up", "down")},
            attention=attention,
            attention_norm=dict(scale=weight(f"{name}.input_layernorm")),
            mlp_norm=dict(scale=weight(f"{name}.post_attention_layernorm")),
        )

    parameters = dict(
        embed=dict(embedding=weight("embed_tokens")),
        blocks={i: block(f"layers.{i}") for i in range(config.num_hidden_layers)},
        norm=dict(scale=weight("norm")),
    )
    graph, state = nnx.split(nnx.eval_shape(lambda: Llama(config, dtype, nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, parameters)
    return nnx.merge(graph, state)


def generate(
    model: Llama, tokens: np.ndarray, valid: np.ndarray, new_tokens: int, stop_token: int
) -> Iterator[list[list[int]]]:
    """Yields the answers so far after each step. A finished sequence goes on as padding."""
    batch, length = tokens.shape
    for block in model.blocks:
        block.attention.init_cache((batch, length + new_tokens, block.attention.in_features))
    graph, caches, parameters = nnx.split(model, nnx.Cache, ...)

    @functools.partial(jax.jit, donate_argnames="caches")
    def step(parameters: Any, caches: Any, tokens: Any, valid: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, caches, parameters)
        return model(tokens, valid).argmax(-1), nnx.state(model, nnx.Cache)

    answers: list[list[int]] = [[] for _ in range(batch)]
    running = np.ones(batch, bool)
    for _ in range(new_tokens):
        chosen, caches = step(parameters, caches, tokens, valid)
        chosen = np.asarray(chosen)
        running = running & (chosen != stop_token)
        for sequence in np.flatnonzero(running):
            answers[sequence].append(int(chosen[sequence]))
        yield answers
        if not running.any():
            return
        tokens, valid = chosen[:, None], running[:, None]


def their_answers(prompts: Sequence[np.ndarray], new_tokens: int, stop: int) -> list[list[int]]:
    """What `transformers` generates for each prompt alone, with no padding."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = []
    for prompt in prompts:
        tokens = torch.tensor(prompt)[None]
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=new_tokens,
            do_sample=False,
        )
        answers.append([token for token in output[0, len(prompt) :].tolist() if token != stop])
    return answers


class Display:
    """Streams a batch of texts: a live line each on a terminal, or else lines as they fill."""

    def __init__(self, count: int) -> None:
        self._live = sys.stdout.isatty()
        self._width = shutil.get_terminal_size().columns - 6
        self._printed = [0] * count
        if self._live:
            print("\n" * count, end="")

    def show(self, texts: Sequence[str]) -> None:
        if self._live:
            print(f"\x1b[{len(texts)}F", end="")
        for i, text in enumerate(texts):
            line = " ".join(text.split())
            if self._live:
                print(f"\x1b[K[{i}] {line[-self._width :]}", flush=True)
            elif len(line) - self._printed[i] >= 40:
                print(f"[{i}] {line[self._printed[i] :].strip()}", flush=True)
                self._printed[i] = len(line)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--padding", choices=("left", "right"), default="left")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 takes the kernels on a GPU, and is not compared with transformers",
    )
    args = parser.parse_args()
    if args.new_tokens < 1:
        parser.error(f"--new-tokens must be at least 1, but is {args.new_tokens}")
    if args.dtype == "float32":
        # A GPU would otherwise multiply float32 with 10 bits of mantissa.
        jax.config.update("jax_default_matmul_precision", "highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    config = transformers.AutoConfig.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side=args.padding)
    chats = [[dict(role="user", content=prompt)] for prompt in args.prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(texts, padding=True, return_tensors="np")
    tokens, valid = batch["input_ids"], batch["attention_mask"].astype(bool)
    print(f"{MODEL}: prompts of {valid.sum(-1).tolist()} tokens, padded on the {args.padding}\n")

    model = load_model(config, jnp.dtype(args.dtype))
    display = Display(len(tokens))
    for answers in generate(model, tokens, valid, args.new_tokens, config.eos_token_id):
        display.show([tokenizer.decode(answer) for answer in answers])
    for prompt, answer in zip(args.prompts, answers):
        print(f"\n> {prompt}\n{tokenizer.decode(answer)}")
    if args.dtype != "float32":
        return 0

    prompts = [row[real] for row, real in zip(tokens, valid)]
    expected = their_answers(prompts, args.new_tokens, config.eos_token_id)
    if answers != expected:
        print(f"\nThe tokens DIFFER from those of transformers:\n{answers}\n{expected}")
        return 1
    print(f"\nAll {sum(map(len, answers))} greedy tokens are those of transformers.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
