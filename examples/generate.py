"""Serves SmolLM2 with continuous batching, and checks each answer against `transformers`.

    pip install ".[examples]"
    python examples/generate.py "What is the capital of France?" "Write a short poem."

Requests join as places and pages come free, and leave when they are answered. One compiled step
takes every mix of prefill chunks and single tokens, and updates the pages in place. In float32
each request's greedy tokens are those that `transformers` gives for it alone.
"""

import argparse
import collections
import dataclasses
import functools
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    "Name three planets.",
    "Explain in one sentence why the sky is blue.",
)
PAGE_SIZE = 16

type Pools = tuple[jax.Array, jax.Array]  # One layer's keys and values.


class Batch(NamedTuple):
    """One step. Its shapes never change: unused rows are spare, and unused places are empty."""

    tokens: np.ndarray  # `[rows]`, like the next.
    positions: np.ndarray
    starts: np.ndarray  # `[places + 1]`: where each place's rows begin.
    lengths: np.ndarray  # `[places]`: the tokens that are in the pages already.
    table: np.ndarray  # `[places, pages]`.


def rope(x: jax.Array, positions: np.ndarray, theta: float) -> jax.Array:
    """Llama's rotary embedding, which pairs feature `d` with feature `d + D / 2`."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = x[..., :half], x[..., half:]
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(rotated, -1, dtype=x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        width, hidden = config.hidden_size, config.intermediate_size
        norm = functools.partial(nnx.RMSNorm, width, epsilon=config.rms_norm_eps, dtype=dtype)
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=dtype, rngs=rngs)
        self.attention_norm, self.mlp_norm = norm(rngs=rngs), norm(rngs=rngs)
        self.head_dim = width // config.num_attention_heads
        shared = config.num_key_value_heads * self.head_dim
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, shared), linear(width, shared)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)
        self.theta = config.rope_parameters["rope_theta"]

    def __call__(self, x: jax.Array, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
        y = self.attention_norm(x)
        q, k, v = (
            f(y).reshape(len(x), -1, self.head_dim) for f in (self.query, self.key, self.value)
        )
        q, k = (rope(z, batch.positions, self.theta) for z in (q, k))
        keys, values, lengths = maskattn.append_to_pages(
            *pools, batch.table, batch.lengths, k, v, query_starts=batch.starts
        )
        y = maskattn.paged_attention(
            q, keys, values, batch.table, lengths, query_starts=batch.starts
        )
        x += self.out(y.reshape(x.shape))
        y = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y)), (keys, values)


class Llama(nnx.Module):
    def __init__(self, config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.embed = nnx.Embed(config.vocab_size, width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List(Block(config, dtype, rngs) for _ in range(config.num_hidden_layers))
        self.norm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, dtype=dtype, rngs=rngs)

    def __call__(self, pools: list[Pools], batch: Batch) -> tuple[jax.Array, list[Pools]]:
        """The logits that follow each place's last row, and the updated pools."""
        x, updated = self.embed(jnp.asarray(batch.tokens)), []
        for block, own in zip(self.blocks, pools, strict=True):
            x, own = block(x, own, batch)
            updated.append(own)
        return self.embed.attend(self.norm(x[batch.starts[1:] - 1])), updated


def load_model(config: Any, dtype: jnp.dtype) -> Llama:
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))

    def weight(name: str) -> jax.Array:
        return stored[f"model.{name}.weight"].astype(dtype)

    def block(name: str) -> dict[str, Any]:
        names = {n: f"self_attn.{n[0]}" for n in ("query", "key", "value", "out")}
        names |= {n: f"mlp.{n}" for n in ("gate", "up", "down")}
        return dict(
            {
                ours: dict(kernel=weight(f"{name}.{theirs}_proj").T)
                for ours, theirs in names.items()
            },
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


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    new_tokens: int  # At most.
    answer: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # How many of its tokens the pages hold.

    @property
    def pending(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]

    @property
    def pages_needed(self) -> int:
        return -(-(len(self.prompt) + self.new_tokens) // PAGE_SIZE)


class Engine:
    """Runs up to `places` requests at once, in steps of `rows` tokens, over `width` pages each."""

    def __init__(self, model: Llama, places: int, rows: int, width: int, stop_token: int) -> None:
        self.places, self.rows, self.width, self.stop_token = places, rows, width, stop_token
        self.free = list(range(places * width))
        self.counts = collections.Counter[str]()
        block, dtype = model.blocks[0], model.embed.embedding.dtype
        shape = len(self.free), PAGE_SIZE, block.key.out_features // block.head_dim, block.head_dim
        self.pools = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in model.blocks]
        graph, parameters = nnx.split(model)

        @functools.partial(jax.jit, donate_argnames="pools")
        def step(parameters: Any, pools: list[Pools], batch: Batch) -> tuple[jax.Array, Any]:
            self.counts["compilations"] += 1
            logits, pools = nnx.merge(graph, parameters)(pools, batch)
            return logits.argmax(-1), pools

        self.step = functools.partial(step, parameters)

    def serve(self, requests: Sequence[Request]) -> Iterator[None]:
        """Fills in the answers, and yields after each step."""
        waiting, running, used = collections.deque(requests), list[Request](), set[int]()
        while waiting or running:
            while waiting and len(running) < self.places:
                running.append(request := waiting.popleft())
                request.pages = [self.free.pop() for _ in range(request.pages_needed)]
                self.counts["pages reused"] += len(used.intersection(request.pages))
                used.update(request.pages)
            running.sort(key=lambda request: len(request.pending))  # Decoding goes first.
            batch = self.next_batch(running)
            chosen, self.pools = self.step(self.pools, batch)
            sizes = np.diff(batch.starts).tolist()
            self.counts["steps"] += 1
            self.counts["steps that mix prefill and decoding"] += 1 in sizes and max(sizes) > 1
            for request, size, token in zip(list(running), sizes, chosen.tolist()):
                request.cached += size
                if request.pending:
                    continue
                request.answer += [token] * (token != self.stop_token)
                if token == self.stop_token or len(request.answer) == request.new_tokens:
                    running.remove(request)
                    self.free += request.pages
            yield

    def next_batch(self, running: Sequence[Request]) -> Batch:
        """Gives each request in turn as many of the rows as it can use."""
        tokens, positions = np.zeros((2, self.rows), np.int32)
        starts, lengths = np.zeros(self.places + 1, np.int32), np.zeros(self.places, np.int32)
        table = np.full((self.places, self.width), -1, np.int32)
        for place, request in enumerate(running):
            chunk = request.pending[: self.rows - starts[place]]
            starts[place + 1 :] += len(chunk)
            rows = slice(*starts[place : place + 2])
            tokens[rows], positions[rows] = chunk, request.cached + np.arange(len(chunk))
            lengths[place], table[place, : len(request.pages)] = request.cached, request.pages
        return Batch(tokens, positions, starts, lengths, table)


def their_answers(prompts: Sequence[list[int]], new_tokens: int, stop: int) -> list[list[int]]:
    """What `transformers` generates for each prompt alone."""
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
    parser.add_argument("--places", type=int, default=3, help="how many requests run at once")
    parser.add_argument("--rows", type=int, default=24, help="how many tokens a step takes")
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="bfloat16 takes the kernels on a GPU, and is not compared with transformers",
    )
    args = parser.parse_args()
    for name in "new_tokens", "places", "rows":
        if (given := getattr(args, name)) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, but is {given}")
    if args.dtype == "float32":
        # A GPU would otherwise multiply float32 with 10 bits of mantissa.
        jax.config.update("jax_default_matmul_precision", "highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    config = transformers.AutoConfig.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chats = [[dict(role="user", content=prompt)] for prompt in args.prompts]
    texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = tokenizer(texts)["input_ids"]
    print(f"{MODEL}: prompts of {[len(prompt) for prompt in prompts]} tokens\n")

    requests = [Request(prompt, args.new_tokens) for prompt in prompts]
    answers, width = [x.answer for x in requests], max(x.pages_needed for x in requests)
    model = load_model(config, jnp.dtype(args.dtype))
    engine = Engine(model, args.places, args.rows, width, config.eos_token_id)
    display = Display(len(requests))
    for _ in engine.serve(requests):
        display.show([tokenizer.decode(answer) for answer in answers])
    for prompt, answer in zip(args.prompts, answers):
        print(f"\n> {prompt}\n{tokenizer.decode(answer)}")
    print("\n" + ", ".join(f"{name}: {count}" for name, count in engine.counts.items()))
    if args.dtype != "float32":
        return 0

    expected = their_answers(prompts, args.new_tokens, config.eos_token_id)
    if answers != expected:
        print(f"\nThe tokens DIFFER from those of transformers:\n{answers}\n{expected}")
        return 1
    print(f"\nAll {sum(map(len, answers))} greedy tokens are those of transformers.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
