"""openai/whisper-tiny's beam search over one `project_kv`, against Flax's own layer.

`speech.wav` is espeak-ng saying "The weather is nice today. Let us walk to the river.", at 16 kHz.
"""

import functools
import pathlib
import wave

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from flax import nnx

import maskattn

MODEL, WIDTH, HEADS, LAYERS = "openai/whisper-tiny", 384, 6, 4
BEAMS, LENGTH = 3, 20
SECOND_SENTENCE = 29_000  # The sample at which it starts.
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
PROJECTIONS = dict(query="q_proj", key="k_proj", value="v_proj", out="out_proj")


def attention(weights, prefix, ours):
    """Whisper's keys have no bias. Flax's layer must have one, which is 0."""
    kind = maskattn.MultiHeadAttention if ours else nnx.MultiHeadAttention
    use_bias = ("query", "value", "out") if ours else True
    make = lambda: kind(HEADS, WIDTH, use_bias=use_bias, decode=False, rngs=nnx.Rngs(0))
    graph, state = nnx.split(nnx.eval_shape(make))

    def load(path, like):
        name = f"{prefix}.{PROJECTIONS[path[0].key]}"
        if path[1].key == "kernel":
            return weights[f"{name}.weight"].T.reshape(like.shape)
        is_key = not ours and path[0].key == "key"
        return jnp.zeros(like.shape) if is_key else weights[f"{name}.bias"].reshape(like.shape)

    return nnx.merge(graph, jax.tree.map_with_path(load, state))


def norm(weights, name, x):
    x = jax.nn.standardize(x, epsilon=1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def feed_forward(weights, prefix, x):
    dense = lambda name, x: (
        x @ weights[f"{prefix}.{name}.weight"].T + weights[f"{prefix}.{name}.bias"]
    )
    hidden = dense("fc1", norm(weights, f"{prefix}.final_layer_norm", x))
    return x + dense("fc2", jax.nn.gelu(hidden, approximate=False))


@jax.jit(static_argnames="ours")
def encode(weights, x, ours):
    """From log-mel features `[batch, 80, 3000]` to `[batch, 1500, WIDTH]`."""
    for name, stride in ("encoder.conv1", 1), ("encoder.conv2", 2):
        x = jax.lax.conv_general_dilated(x, weights[f"{name}.weight"], [stride], [(1, 1)])
        x = jax.nn.gelu(x + weights[f"{name}.bias"][:, None], approximate=False)
    x = x.mT + weights["encoder.embed_positions.weight"]
    for prefix in (f"encoder.layers.{n}" for n in range(LAYERS)):
        layer = attention(weights, f"{prefix}.self_attn", ours)
        x += layer(norm(weights, f"{prefix}.self_attn_layer_norm", x))
        x = feed_forward(weights, prefix, x)
    return norm(weights, "encoder.layer_norm", x)


def decode(weights, tokens, position, attend, cross_attend):
    """The log-probabilities of the token after `tokens [batch, beams]`."""
    embedding = weights["decoder.embed_tokens.weight"]
    x = (embedding[tokens] + weights["decoder.embed_positions.weight"][position])[..., None, :]
    for n in range(LAYERS):
        prefix = f"decoder.layers.{n}"
        x += attend[n](norm(weights, f"{prefix}.self_attn_layer_norm", x), decode=True)
        x += cross_attend[n](norm(weights, f"{prefix}.encoder_attn_layer_norm", x))
        x = feed_forward(weights, prefix, x)
    return jax.nn.log_softmax(norm(weights, "decoder.layer_norm", x[..., 0, :]) @ embedding.T)


def beam_search(weights, features, prompt, end, ours):
    """Each beam's tokens `[batch, BEAMS, LENGTH]` and log-probability, best first."""
    batch, encoded = len(features), encode(weights, features, ours)[:, None]
    layers = lambda name: [
        attention(weights, f"decoder.layers.{n}.{name}", ours) for n in range(LAYERS)
    ]
    attend, cross = layers("self_attn"), layers("encoder_attn")
    for layer in attend:
        layer.init_cache((batch, BEAMS, LENGTH, WIDTH))
    if ours:
        memories = [layer.project_kv(encoded) for layer in cross]
        assert all(memory.lengths.shape == (batch, 1) for memory in memories)
    else:
        memories = [jnp.repeat(encoded, BEAMS, 1)] * LAYERS

    @nnx.jit
    def step(weights, attend, cross, memories, tokens, position):
        cross = [functools.partial(layer, inputs_k=x) for layer, x in zip(cross, memories)]
        return decode(weights, tokens, position, attend, cross)

    tokens, rows = np.zeros((batch, BEAMS, LENGTH), np.int32), np.arange(batch)[:, None]
    tokens[..., : len(prompt)] = prompt
    scores = np.tile(np.where(np.arange(BEAMS) == 0, 0.0, -np.inf), (batch, 1))
    for t in range(LENGTH - 1):
        log_p = np.array(step(weights, attend, cross, memories, tokens[..., t], t))
        if t + 1 < len(prompt):
            continue
        log_p[tokens[..., t] == end] = np.where(np.arange(log_p.shape[-1]) == end, 0, -np.inf)
        totals = (scores[..., None] + log_p).reshape(batch, -1)
        best = np.argsort(-totals)[:, :BEAMS]
        parents, chosen = np.divmod(best, log_p.shape[-1])
        scores, tokens = totals[rows, best], tokens[rows, parents]
        tokens[..., t + 1] = chosen
        reorder = lambda x, parents=parents: x[rows, parents] if x.ndim else x
        for layer in attend:
            nnx.update(layer, jax.tree.map(reorder, nnx.state(layer, nnx.Cache)))
    return tokens, scores


@pytest.mark.slow
class WhisperTest(absltest.TestCase):
    def test_beams_over_one_memory_have_the_tokens_of_flaxs_layer(self):
        torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
        hub, safetensors = map(pytest.importorskip, ("huggingface_hub", "safetensors.numpy"))
        stored = safetensors.load_file(hub.hf_hub_download(MODEL, "model.safetensors"))
        weights = {name.removeprefix("model."): jnp.asarray(x) for name, x in stored.items()}
        tokenizer = transformers.WhisperTokenizer.from_pretrained(MODEL)
        with wave.open(str(pathlib.Path(__file__).with_name("speech.wav"))) as file:
            audio = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
        extract = transformers.WhisperFeatureExtractor.from_pretrained(MODEL)
        features = extract([audio, audio[SECOND_SENTENCE:]], sampling_rate=16_000).input_features
        prompt, end = tokenizer.convert_tokens_to_ids(PROMPT), tokenizer.eos_token_id

        search = functools.partial(beam_search, weights, np.asarray(features), prompt, end)
        with jax.default_matmul_precision("highest"):
            (tokens, scores), (flax_tokens, flax_scores) = search(ours=True), search(ours=False)
        np.testing.assert_array_equal(tokens, flax_tokens)
        np.testing.assert_allclose(scores, flax_scores, atol=1e-3)
        self.assertLen(np.unique(tokens.reshape(-1, LENGTH), axis=0), 2 * BEAMS)
        for best in tokens[:, 0]:
            self.assertIn("walk to the river", tokenizer.decode(best))

        # Both searches share the rest of the model, so `transformers` scores each best beam too.
        model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
        best = torch.tensor(tokens[:, 0]).long()
        with torch.no_grad():
            logits = model(torch.tensor(np.asarray(features)), decoder_input_ids=best).logits
        each = logits[:, :-1].log_softmax(-1).gather(-1, best[:, 1:, None])[..., 0]
        expected = (each * (best[:, :-1] != end))[:, len(prompt) - 1 :].sum(-1)
        np.testing.assert_allclose(scores[:, 0], expected.numpy(), atol=1e-3)


if __name__ == "__main__":
    absltest.main()
