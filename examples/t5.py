"""Runs t5-small with `scores.relative`, and checks it against `transformers`.

    pip install ".[examples]"
    python examples/t5.py

It compares the logits, and the gradients of both tables of relative biases, on "xla" in full
float32 and on the GPU kernels. Without a GPU those are the H100's, interpreted.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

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
TABLE = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
STACKS = "encoder", "decoder"
# For the logits and the gradients, as shares of their largest magnitude. The gradients are sums
# that nearly cancel, in float32 on both sides. The kernels' float32 products have 14 bits.
FLOAT32_TOLERANCES, KERNEL_TOLERANCES = (1e-5, 5e-4), (1e-4, 2e-3)


def relative_score(embedding: jax.Array, reach: int, *, bidirectional: bool) -> scores.Score:
    """Spreads `[buckets, heads]` over the distances up to `reach`, beyond which none differ."""
    ahead = np.arange(-reach, reach + 1 if bidirectional else 1)
    count = len(embedding) // (2 if bidirectional else 1)
    exact, distance = count // 2, np.abs(ahead)
    far = np.log(np.maximum(distance, exact) / exact) / np.log(reach / exact) * (count - exact)
    bucket = np.minimum(np.minimum(distance, exact) + (far + 1e-6).astype(int), count - 1)
    return scores.relative(embedding[bucket + count * (ahead > 0)].T, left=reach)


def logits_of(tables: Any, weights: Any, batch: Any, config: Any, **options: Any) -> jax.Array:
    def norm(x: jax.Array, name: str) -> jax.Array:
        variance = (x * x).mean(-1, keepdims=True) + config.layer_norm_epsilon
        return x * jax.lax.rsqrt(variance) * weights[f"{name}layer_norm.weight"]

    def attend(x: jax.Array, memory: jax.Array, name: str, **keywords: Any) -> jax.Array:
        q, k, v = (
            (y @ weights[f"{name}.{w}.weight"].T).reshape(*y.shape[:2], config.num_heads, -1)
            for y, w in zip((x, memory, memory), "qkv")
        )
        out = maskattn.dot_product_attention(q, k, v, scale=1.0, **keywords, **options)
        return out.reshape(*x.shape[:2], -1) @ weights[f"{name}.o.weight"].T

    def stack(name: str, tokens: jax.Array, memory: jax.Array | None) -> jax.Array:
        reach, x = config.relative_attention_max_distance, weights["shared.weight"][tokens]
        score = relative_score(tables[name], reach, bidirectional=memory is None)
        source = masks.padding(key=batch["attention_mask"])
        for block in range(config.num_layers):
            layer = f"{name}.block.{block}.layer."
            y, own = norm(x, layer + "0."), source if memory is None else masks.causal()
            x += attend(y, y, layer + "0.SelfAttention", mask=own, score=score)
            if memory is not None:
                x += attend(norm(x, layer + "1."), memory, layer + "1.EncDecAttention", mask=source)
            layer += "1." if memory is None else "2."
            up, down = (weights[f"{layer}DenseReluDense.{w}.weight"] for w in ("wi", "wo"))
            x += jax.nn.relu(norm(x, layer) @ up.T) @ down.T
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


def main() -> int:
    # A GPU would otherwise multiply float32 with 10 bits of mantissa in the dense layers.
    jax.config.update("jax_default_matmul_precision", "highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    sources, targets = map(list, zip(*PAIRS))
    given = dict(tokenizer(sources, text_target=targets, padding=True, return_tensors="pt"))
    given["labels"][given["labels"] == tokenizer.pad_token_id] = -100
    given["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(given["labels"])
    print(f"{MODEL}: sources of {given['attention_mask'].sum(-1).tolist()} tokens")

    output = model(**given)
    output.loss.backward()
    expected = {name: model.get_parameter(TABLE.format(name)).grad.numpy() for name in STACKS}
    expected["logits"] = output.logits.detach().numpy()
    weights, batch = ({n: x.numpy() for n, x in y.items()} for y in (model.state_dict(), given))

    on_gpu = jax.default_backend() == "gpu"
    kernels = maskattn.Pallas() if on_gpu else maskattn.Pallas(arch="sm90", interpret=True)
    agreed = True
    for name, options, (for_logits, for_gradients) in (
        ('"xla"', dict(implementation="xla"), FLOAT32_TOLERANCES),
        (
            "the GPU kernels" if on_gpu else "the sm90 kernels, interpreted",
            dict(implementation=kernels, precision="default"),
            KERNEL_TOLERANCES,
        ),
    ):
        found = ours(weights, batch, model.config, **options)
        errors = {n: np.abs(found[n] - x).max() / np.abs(x).max() for n, x in expected.items()}
        allowed = dict.fromkeys(STACKS, for_gradients) | dict(logits=for_logits)
        passed = all(errors[n] <= allowed[n] for n in errors)
        agreed &= passed
        print(f"\n{name}: {'agrees' if passed else 'DISAGREES'} with transformers")
        for n, error in errors.items():
            what = n if n == "logits" else f"gradient of the {n}'s table"
            print(f"  {what}: off by {error:.2g} of the largest, allowed {allowed[n]:g}")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
