"""Runs t5-small with `scores.relative`.

    pip install ".[examples]"
    python examples/t5.py
    python examples/t5.py --translate

It computes the logits, and the gradients of both tables of relative biases, on "xla" in full
float32, and checks those of the GPU kernels against them. Without a GPU the kernels are the H100's,
interpreted. `--translate` instead decodes greedily with the NNX layer, which projects the encoder's
keys and values once.

`--compare` checks the results of either against `transformers`, and needs the `compare` extra.
"""

import argparse
import functools
import importlib.util
import json
import pathlib
import sys
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import maskattn
from maskattn import masks, scores

MODEL = "google-t5/t5-small"
PAIRS = (
    ("translate English to German: The house is wonderful.", "Das Haus ist wunderbar."),
    (
        "summarize: It was the best of times, it was the worst of times, it was the age of wisdom,"
        " it was the age of foolishness, it was the epoch of belief, it was the epoch of"
        " incredulity, it was the season of Light, it was the season of Darkness, it was the spring"
        " of hope, it was the winter of despair, we had everything before us, we had nothing before"
        " us, we were all going direct to Heaven, we were all going direct the other way - in"
        " short, the period was so far like the present period, that some of its noisiest"
        " authorities insisted on its being received, for good or for evil, in the superlative"
        " degree of comparison only.",
        "the period was so far like the present period, that some of its noisiest authorities"
        " insisted on its being received.",
    ),
)
SENTENCES = (
    "translate English to German: The house is wonderful.",
    "translate English to French: We walked along the river until it was too dark to see the path.",
    "translate English to Romanian: Where is the nearest railway station?",
)
MOST_TOKENS = 48
MAX_DISTANCE = 128  # Of the relative biases. T5's default, which config.json leaves out.
TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
STACKS = "encoder", "decoder"
# For the logits and the gradients, as shares of their largest magnitude. The gradients are sums
# that nearly cancel, in float32 on both sides. The kernels' float32 products have 14 bits.
FLOAT32_TOLERANCES, KERNEL_TOLERANCES = (1e-5, 1e-4), (1e-4, 2e-3)


def relative_score(embedding: jax.Array, reach: int, *, bidirectional: bool) -> scores.Score:
    """Spreads `[buckets, heads]` over the distances up to `reach`, beyond which none differ."""
    ahead = np.arange(-reach, reach + 1 if bidirectional else 1)
    count = len(embedding) // (2 if bidirectional else 1)
    exact, distance = count // 2, np.abs(ahead)
    far = np.log(np.maximum(distance, exact) / exact) / np.log(reach / exact) * (count - exact)
    bucket = np.minimum(np.minimum(distance, exact) + (far + 1e-6).astype(int), count - 1)
    return scores.relative(embedding[bucket + count * (ahead > 0)].T, left=reach)


def rms_norm(weights: Any, epsilon: float, x: jax.Array, name: str) -> jax.Array:
    variance = (x * x).mean(-1, keepdims=True) + epsilon
    return x * jax.lax.rsqrt(variance) * weights[f"{name}layer_norm.weight"]


def feed_forward(weights: Any, x: jax.Array, name: str) -> jax.Array:
    up, down = (weights[f"{name}DenseReluDense.{w}.weight"] for w in ("wi", "wo"))
    return jax.nn.relu(x @ up.T) @ down.T


def logits_of(tables: Any, weights: Any, batch: Any, config: Any, **options: Any) -> jax.Array:
    norm = functools.partial(rms_norm, weights, config.layer_norm_epsilon)

    def attend(x: jax.Array, memory: jax.Array, name: str, **keywords: Any) -> jax.Array:
        q, k, v = (
            (y @ weights[f"{name}.{w}.weight"].T).reshape(*y.shape[:2], config.num_heads, -1)
            for y, w in zip((x, memory, memory), "qkv")
        )
        out = maskattn.dot_product_attention(q, k, v, scale=1.0, **keywords, **options)
        return out.reshape(*x.shape[:2], -1) @ weights[f"{name}.o.weight"].T

    def stack(name: str, tokens: jax.Array, memory: jax.Array | None) -> jax.Array:
        x = weights["shared.weight"][tokens]
        score = relative_score(tables[name], MAX_DISTANCE, bidirectional=memory is None)
        source = masks.padding(key=batch["attention_mask"])
        for block in range(config.num_layers):
            layer = f"{name}.block.{block}.layer."
            y, own = norm(x, layer + "0."), source if memory is None else masks.causal()
            x += attend(y, y, layer + "0.SelfAttention", mask=own, score=score)
            if memory is not None:
                x += attend(norm(x, layer + "1."), memory, layer + "1.EncDecAttention", mask=source)
            layer += "1." if memory is None else "2."
            x += feed_forward(weights, norm(x, layer), layer)
        return norm(x, f"{name}.final_")

    x = stack("decoder", batch["decoder_input_ids"], stack("encoder", batch["input_ids"], None))
    return x @ weights["shared.weight"].T * config.d_model**-0.5


def ours(weights: Any, batch: Any, config: Any, **options: Any) -> dict[str, np.ndarray]:
    def loss(tables: Any, weights: Any) -> tuple[jax.Array, jax.Array]:
        logits, labels = logits_of(tables, weights, batch, config, **options), batch["labels"]
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), labels.clip(0)[..., None], -1)
        return -chosen[..., 0].mean(where=labels >= 0), logits

    tables = {name: weights[TABLE.format(name)] for name in STACKS}
    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(tables, weights)
    return jax.device_get(dict(gradients, logits=logits))


class Stack(nnx.Module):
    """T5's encoder or decoder, on maskattn's layer. `weights` has the parameters outside those."""

    def __init__(self, name: str, weights: Any, config: Any) -> None:
        self.name, self.epsilon = name, config.layer_norm_epsilon
        is_encoder = name == "encoder"
        score = relative_score(weights[TABLE.format(name)], MAX_DISTANCE, bidirectional=is_encoder)

        def layer(path: str, **settings: Any) -> maskattn.MultiHeadAttention:
            sizes = config.num_heads, config.d_model, config.num_heads * config.d_kv
            made = maskattn.MultiHeadAttention(
                *sizes, use_bias=False, scale=1.0, rngs=nnx.Rngs(0), **settings
            )
            for part, letter in zip((made.query, made.key, made.value, made.out), "qkvo"):
                kernel = weights[f"{name}.block.{path}.{letter}.weight"].T
                part.kernel[...] = jnp.asarray(kernel).reshape(part.kernel.shape)
            return made

        blocks, own = range(config.num_layers), dict(score=score, decode=not is_encoder)
        self.own = nnx.List(layer(f"{i}.layer.0.SelfAttention", **own) for i in blocks)
        self.cross = nnx.List(
            layer(f"{i}.layer.1.EncDecAttention") for i in blocks if not is_encoder
        )

    def __call__(self, weights: Any, tokens: Any, memories: Any = (), **call: Any) -> jax.Array:
        x = weights["shared.weight"][tokens]
        norm = functools.partial(rms_norm, weights, self.epsilon)
        for block, own in enumerate(self.own):
            path = f"{self.name}.block.{block}.layer."
            x += own(norm(x, path + "0."), **call)
            if memories:
                x += self.cross[block](norm(x, path + "1."), memories[block])
            path += "2." if memories else "1."
            x += feed_forward(weights, norm(x, path), path)
        return norm(x, f"{self.name}.final_")


@nnx.jit
def encode(encoder: Stack, decoder: Stack, weights: Any, tokens: Any, valid: Any) -> Any:
    """Each decoder layer's keys and values of the sources."""
    encoded = encoder(weights, tokens, valid=valid)
    return [layer.project_kv(encoded, valid=valid) for layer in decoder.cross]


@nnx.jit
def next_token(decoder: Stack, weights: Any, token: Any, memories: Any) -> jax.Array:
    x = decoder(weights, token[:, None], memories)
    return (x[:, 0] @ weights["shared.weight"].T).argmax(-1)


def tokenize(tokenizer: Tokenizer, texts: Any) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, padded on the right, and which of them are real."""
    encoded = tokenizer.encode_batch(list(texts))
    return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])


def translate(weights: Any, config: Any, tokenizer: Tokenizer, compare: bool) -> bool:
    """Translates the sentences as one padded batch."""
    encoder, decoder = (Stack(name, weights, config) for name in STACKS)
    weights = jax.device_put({n: x for n, x in weights.items() if "Attention" not in n})
    for layer in decoder.own:
        layer.init_cache((len(SENTENCES), MOST_TOKENS, config.d_model))
    memories = encode(encoder, decoder, weights, *tokenize(tokenizer, SENTENCES))
    steps = [np.full(len(SENTENCES), config.decoder_start_token_id, np.int32)]
    while len(steps) <= MOST_TOKENS and not np.equal(steps, config.eos_token_id).any(0).all():
        steps.append(np.asarray(next_token(decoder, weights, steps[-1], memories)))

    agreed = True
    for sentence, found in zip(SENTENCES, np.transpose(steps).tolist()):
        if config.eos_token_id in found:
            found = found[: found.index(config.eos_token_id) + 1]
        print(f"{sentence}\n  {tokenizer.decode(found)}")
        if compare:
            same = found == their_translation(sentence)
            agreed &= same
            verdict = "the same as" if same else "NOT"
            print(f"  {len(found) - 1} tokens, {verdict} those of transformers")
    return agreed


def check_gradients(weights: Any, config: Any, tokenizer: Tokenizer, compare: bool) -> bool:
    (sources, valid), (targets, is_target) = (tokenize(tokenizer, texts) for texts in zip(*PAIRS))
    batch = dict(
        input_ids=sources,
        attention_mask=valid,
        decoder_input_ids=np.insert(targets[:, :-1], 0, config.decoder_start_token_id, axis=1),
        labels=np.where(is_target, targets, -100),
    )
    print(f"{MODEL}: sources of {valid.sum(-1).tolist()} tokens", flush=True)

    on_xla = ours(weights, batch, config, implementation="xla")
    reference, expected = ("transformers", theirs(batch)) if compare else ('"xla"', on_xla)

    def agrees(name: str, found: dict[str, np.ndarray], tolerances: tuple[float, float]) -> bool:
        errors = {n: np.abs(found[n] - x).max() / np.abs(x).max() for n, x in expected.items()}
        allowed = dict(logits=tolerances[0]) | dict.fromkeys(STACKS, tolerances[1])
        passed = all(errors[n] <= allowed[n] for n in errors)
        print(f"\n{name}: {'agrees' if passed else 'DISAGREES'} with {reference}")
        for n, error in errors.items():
            what = n if n == "logits" else f"gradient of the {n}'s table"
            print(f"  {what}: off by {error:.2g} of the largest, allowed {allowed[n]:g}")
        return passed

    xla_agrees = not compare or agrees('"xla"', on_xla, FLOAT32_TOLERANCES)
    name, kernels = "the GPU kernels", maskattn.Pallas()
    if jax.default_backend() != "gpu":
        name = "the sm90 kernels, interpreted"
        kernels = maskattn.Pallas(arch="sm90", interpret=True)
    on_kernels = ours(weights, batch, config, implementation=kernels, precision="default")
    return agrees(name, on_kernels, KERNEL_TOLERANCES) and xla_agrees


@functools.cache
def their_model() -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(MODEL)


def their_translation(sentence: str) -> list[int]:
    model, tokenizer = their_model()
    greedy = dict(max_new_tokens=MOST_TOKENS, num_beams=1, do_sample=False)
    return model.generate(**tokenizer(sentence, return_tensors="pt"), **greedy)[0].tolist()


def theirs(batch: Any) -> dict[str, np.ndarray]:
    """What `ours` returns, from `transformers`."""
    import torch

    model, _ = their_model()
    output = model(**{name: torch.tensor(x) for name, x in batch.items()})
    output.loss.backward()
    gradients = {name: model.get_parameter(TABLE.format(name)).grad.numpy() for name in STACKS}
    return dict(gradients, logits=output.logits.detach().numpy())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--translate", action="store_true")
    parser.add_argument("--compare", action="store_true", help="check against transformers")
    args = parser.parse_args()
    if args.compare and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        parser.error('--compare needs PyTorch and transformers: pip install ".[compare]"')
    # A GPU would otherwise multiply float32 with 10 bits of mantissa in the dense layers.
    jax.config.update("jax_default_matmul_precision", "highest")

    settings = json.loads(pathlib.Path(hf_hub_download(MODEL, "config.json")).read_text())
    config = types.SimpleNamespace(**settings)
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding(pad_id=config.pad_token_id)
    run = translate if args.translate else check_gradients
    return 0 if run(weights, config, tokenizer, args.compare) else 1


if __name__ == "__main__":
    sys.exit(main())
