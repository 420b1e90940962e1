"""Serves SmolLM2 with continuous batching.

    pip install ".[examples]"
    python examples/generate.py "What is the capital of France?" "Write a short poem."

Requests join as places and pages come free, and leave when they are answered. One compiled step
takes every mix of prefill chunks and single tokens, and updates the pages in place.
The model is the `Llama` of finetune.py.

`--compare` checks that each request's greedy tokens are those that `transformers` gives for it
alone, and needs the `compare` extra.
"""

import argparse
import collections
import dataclasses
import functools
import importlib.util
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from finetune import Block, Llama, load_model
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import maskattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "What is the capital of France?",
    "Write a short poem about the rain.",
    "My bread comes out dense and flat, though I follow the recipe. Give me one likely reason.",
    "Name three planets.",
    "Explain in one sentence why the sky is blue.",
)
CHAT = (  # The model's chat template, for one question.
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PAGE_SIZE = 16

type Pools = tuple[jax.Array, jax.Array]  # The pages of all layers' keys, and of their values.


class Batch(NamedTuple):
    """One step. Its shapes never change: unused rows are spare, and unused places are empty."""

    tokens: np.ndarray  # `[rows]`, like the next.
    positions: np.ndarray
    starts: np.ndarray  # `[places + 1]`: where each place's rows begin.
    lengths: np.ndarray  # `[places]`: the tokens that are in the pages already.
    table: np.ndarray  # `[places, pages]`.


def paged_forward(model: Llama, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
    """The logits that follow each place's last row, and the updated pools.

    Calling an attention layer would use its own dense cache. For pages, this puts
    `append_to_pages` and `paged_attention` between the layer's projections.
    """
    layers = count_layers(model)

    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
    def run_blocks(carry: tuple[jax.Array, Pools], block: Block, index: jax.Array) -> Any:
        (x, pools), layer = carry, block.attention
        y = block.attention_norm(x)
        q, k = (layer.rope(project(y), batch.positions) for project in (layer.query, layer.key))
        table = batch.table * layers + index  # Each page stands for one in every layer.
        keys, values, lengths = maskattn.append_to_pages(
            *pools, table, batch.lengths, k, layer.value(y), query_starts=batch.starts
        )
        y = maskattn.paged_attention(q, keys, values, table, lengths, query_starts=batch.starts)
        x += layer.out(y)
        return x + block.mlp(block.mlp_norm(x)), (keys, values)

    x, pools = run_blocks((model.embed(batch.tokens), pools), model.blocks, jnp.arange(layers))
    return model.embed.attend(model.norm(x[batch.starts[1:] - 1])), pools


def count_layers(model: Llama) -> int:
    return model.blocks.attention.query.kernel.shape[0]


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
        layer = model.blocks.attention
        shape = count_layers(model) * len(self.free), PAGE_SIZE, layer.num_kv_heads, layer.head_dim
        self.pools = jnp.zeros(shape, layer.dtype), jnp.zeros(shape, layer.dtype)
        graph, parameters = nnx.split(model)
        parameters = jax.tree.map(lambda x: x.astype(layer.dtype), parameters)

        @functools.partial(jax.jit, donate_argnames="pools")
        def step(parameters: Any, pools: Pools, batch: Batch) -> tuple[jax.Array, Pools]:
            self.counts["compilations"] += 1
            logits, pools = paged_forward(nnx.merge(graph, parameters), pools, batch)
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


def their_answers(prompts: Sequence[str], new_tokens: int, stop: int) -> list[list[int]]:
    """What `transformers` generates for each prompt alone."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    answers = []
    for prompt in prompts:
        chat = [dict(role="user", content=prompt)]
        given = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        output = model.generate(**given, max_new_tokens=new_tokens, do_sample=False)
        answer = output[0, given["input_ids"].shape[1] :].tolist()
        answers.append([token for token in answer if token != stop])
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
        help="bfloat16 takes the kernels on a GPU",
    )
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    args = parser.parse_args()
    for name in "new_tokens", "places", "rows":
        if (given := getattr(args, name)) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1, but is {given}")
    if args.compare and args.dtype != "float32":
        parser.error("--compare needs --dtype float32, since rounding changes greedy tokens")
    if args.compare and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        parser.error('--compare needs PyTorch and transformers: pip install ".[compare]"')
    if args.dtype == "float32":
        # A GPU would otherwise multiply float32 with 10 bits of mantissa.
        jax.config.update("jax_default_matmul_precision", "highest")

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    stop_token = tokenizer.token_to_id("<|im_end|>")
    prompts = [tokenizer.encode(CHAT.format(prompt)).ids for prompt in args.prompts]
    print(f"{MODEL}: prompts of {[len(prompt) for prompt in prompts]} tokens\n")

    requests = [Request(prompt, args.new_tokens) for prompt in prompts]
    answers, width = [x.answer for x in requests], max(x.pages_needed for x in requests)
    engine = Engine(load_model(MODEL, args.dtype), args.places, args.rows, width, stop_token)
    display = Display(len(requests))
    for _ in engine.serve(requests):
        display.show([tokenizer.decode(answer) for answer in answers])
    for prompt, answer in zip(args.prompts, answers):
        print(f"\n> {prompt}\n{tokenizer.decode(answer)}")
    print("\n" + ", ".join(f"{name}: {count}" for name, count in engine.counts.items()))
    if not args.compare:
        return 0

    expected = their_answers(args.prompts, args.new_tokens, stop_token)
    if answers != expected:
        print(f"\nThe tokens DIFFER from those of transformers:\n{answers}\n{expected}")
        return 1
    print(f"\nAll {sum(map(len, answers))} greedy tokens are those of transformers.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
