"""Runs distilgpt2 on maskattn's layers.

    pip install ".[examples]"
    python examples/gpt2.py

The prompts are padded on the left, so under the causal mask every padding row is empty. The model
runs on "xla" in full float32, and then twice in layers that name no implementation, and so take the
GPU kernel once it has passed its first-use check: with Flax's default dtypes, which are float32,
and with half-precision attention. Without a GPU that is the H100's kernel, interpreted.

The kernel's logits are compared with those of "xla". `--compare` checks all three runs against
`transformers` instead, and needs the `compare` extra.
"""

import argparse
import importlib.util
import json
import os
import pathlib
import sys
import types
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import maskattn

MODEL = "distilbert/distilgpt2"
PROMPTS = (
    "Hello",
    "The Eiffel Tower is in the city of",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age"
    " of foolishness, it was the epoch of belief, it was the epoch of incredulity, it was the"
    " season of Light, it was the season of Darkness, it was the spring of hope, it was the winter"
    " of despair, we had everything before us, we had nothing before us, we were all going direct"
    " to Heaven, we were all going direct the other way - in short, the period was so far like the"
    " present period, that some of its noisiest authorities insisted on its being received, for"
    " good or for evil, in the superlative degree of",
)
FLOAT32_TOLERANCE = 1e-3  # The logits are near -100, where one float32 step is 8e-6.
KERNEL_TOLERANCE = 0.05  # Its float32 products have 14 bits.
# A GPU would otherwise multiply float32 with 10 bits of mantissa in the dense layers.
HIGHEST = jax.lax.Precision.HIGHEST


class Block(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, **attention: Any) -> None:
        width, epsilon = config.n_embd, config.layer_norm_epsilon
        self.ln_1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.attn = maskattn.MultiHeadAttention(
            config.n_head, width, decode=False, rngs=rngs, **attention
        )
        self.ln_2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.c_fc = nnx.Linear(width, 4 * width, precision=HIGHEST, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, precision=HIGHEST, rngs=rngs)

    def __call__(self, x: jax.Array, valid: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x), is_causal=True, valid=valid)
        return x + self.c_proj(jax.nn.gelu(self.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs, **attention: Any) -> None:
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.h = nnx.List(Block(config, rngs, **attention) for _ in range(config.n_layer))
        self.ln_f = nnx.LayerNorm(config.n_embd, epsilon=config.layer_norm_epsilon, rngs=rngs)

    def __call__(self, tokens: jax.Array, valid: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(jnp.cumsum(valid, -1) - valid)
        for block in self.h:
            x = block(x, valid)
        return jnp.dot(self.ln_f(x), self.wte.embedding[...].T, precision=HIGHEST)


def load_parameters(config: Any) -> dict[str, Any]:
    """The Hugging Face checkpoint, in the shape of `GPT2`'s parameter tree."""
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    width, heads = config.n_embd, config.n_head

    def module(name: str, weight: str) -> dict[str, np.ndarray]:
        found = {weight: f"transformer.{name}.weight", "bias": f"transformer.{name}.bias"}
        return {ours: stored[theirs] for ours, theirs in found.items() if theirs in stored}

    def attention(name: str) -> dict[str, Any]:
        fused, out = module(f"{name}.c_attn", "kernel"), module(f"{name}.c_proj", "kernel")
        kernels = fused["kernel"].reshape(width, 3, heads, -1)
        biases = fused["bias"].reshape(3, heads, -1)
        projections = {
            projection: dict(kernel=kernels[:, i], bias=biases[i])
            for i, projection in enumerate(("query", "key", "value"))
        }
        return dict(projections, out=dict(out, kernel=out["kernel"].reshape(heads, -1, width)))

    def block(name: str) -> dict[str, Any]:
        return dict(
            ln_1=module(f"{name}.ln_1", "scale"),
            attn=attention(f"{name}.attn"),
            ln_2=module(f"{name}.ln_2", "scale"),
            c_fc=module(f"{name}.mlp.c_fc", "kernel"),
            c_proj=module(f"{name}.mlp.c_proj", "kernel"),
        )

    parameters = dict(
        wte=module("wte", "embedding"),
        wpe=module("wpe", "embedding"),
        h={i: block(f"h.{i}") for i in range(config.n_layer)},
        ln_f=module("ln_f", "scale"),
    )
    return jax.tree.map(jnp.asarray, parameters)


def our_logits(config: Any, parameters: Any, batch: Any, **attention: Any) -> np.ndarray:
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0), **attention)))
    nnx.replace_by_pure_dict(state, parameters)
    forward = jax.jit(lambda state, *inputs: nnx.merge(graph, state)(*inputs))
    return np.asarray(forward(state, batch["input_ids"], batch["attention_mask"]))


def their_logits(batch: Any, dtype: str) -> np.ndarray:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    tokens, valid = torch.tensor(batch["input_ids"]), torch.tensor(batch["attention_mask"])
    with torch.no_grad():
        output = model(tokens, attention_mask=valid, position_ids=valid.cumsum(-1) - valid)
    return output.logits.float().numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--half", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    args = parser.parse_args()
    if args.compare and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        parser.error('--compare needs PyTorch and transformers: pip install ".[compare]"')
    # A fallback to "xla" would agree too, and prove nothing of the kernel.
    warnings.filterwarnings("error", "maskattn falls back")

    settings = json.loads(pathlib.Path(hf_hub_download(MODEL, "config.json")).read_text())
    config = types.SimpleNamespace(**settings)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding(direction="left", pad_id=config.eos_token_id)
    encoded = tokenizer.encode_batch(list(args.prompts))
    batch = dict(
        input_ids=np.array([x.ids for x in encoded]),
        attention_mask=np.array([x.attention_mask for x in encoded]),
    )
    real = batch["attention_mask"].astype(bool)
    lengths = real.sum(-1).tolist()
    if min(lengths) == 0 or max(lengths) > config.n_positions:
        parser.error(f"each prompt needs 1 to {config.n_positions} tokens, but they have {lengths}")
    print(f"{MODEL}: prompts of {lengths} tokens, padded on the left")

    parameters = load_parameters(config)
    on_xla = our_logits(config, parameters, batch, implementation="xla", precision=HIGHEST)
    reference = "transformers" if args.compare else '"xla"'
    expected = their_logits(batch, "float32") if args.compare else on_xla

    def error(logits: np.ndarray) -> float:
        return float(np.abs(logits - expected)[real].max())

    def report(name: str, logits: np.ndarray, allowed: float | None) -> bool:
        passed = bool(np.isfinite(logits).all())
        if allowed is None:
            print(f"\n{name}: logits within {error(logits):.2g} of {reference}")
        else:
            passed &= error(logits) <= allowed
            print(f"\n{name}: {'agrees' if passed else 'DISAGREES'} with {reference}")
            print(f"  largest logit error {error(logits):.2g}, allowed {allowed:.2g}")
        for prompt, token in zip(args.prompts, logits[:, -1].argmax(-1).tolist()):
            print(f"  {prompt[-40:]!r:>44} -> {tokenizer.decode([token])!r}")
        return passed

    kernel = "the GPU kernel"
    if jax.default_backend() != "gpu":
        arch = os.environ.setdefault("MASKATTN_INTERPRET", "sm90")
        kernel = f"the {arch} kernel, interpreted"
    agreed = not args.compare or report('float32 on "xla"', on_xla, FLOAT32_TOLERANCE)
    in_float32 = our_logits(config, parameters, batch)
    agreed &= report(f"Flax's default dtypes on {kernel}", in_float32, KERNEL_TOLERANCE)
    in_half = our_logits(config, parameters, batch, dtype=jnp.dtype(args.half))
    # The bound in half precision is the error that `transformers` itself has in that dtype.
    allowed = error(their_logits(batch, args.half)) if args.compare else None
    agreed &= report(f"{args.half} on {kernel}", in_half, allowed)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
