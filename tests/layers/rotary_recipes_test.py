"""The manual's rotary recipes, against each model's own rotary module in `transformers`."""

import functools
import importlib
import pathlib
import re

import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from tests.layers_harness import normal

_MANUAL = pathlib.Path(__file__).parents[2] / "docs/layers.md"
_LLAMA_3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_ORIGINAL = "original_max_position_embeddings"

# For each recipe: the model, the prefixes of its config and rotary classes, its head size, and its
# `rope_parameters`.
_MODELS = dict(
    llama_3_1=("llama", "Llama", "Llama", 128, {**_LLAMA_3, "rope_theta": 5e5, _ORIGINAL: 8192}),
    qwen_2_5_long=(
        *("qwen2", "Qwen2", "Qwen2", 128),
        {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, _ORIGINAL: 32_768},
    ),
    pythia=("gpt_neox", "GPTNeoX", "GPTNeoX", 64, dict(rope_theta=1e4, partial_rotary_factor=0.25)),
    qwen_2_vl=(
        *("qwen2_vl", "Qwen2VLText", "Qwen2VL", 128),
        dict(rope_theta=1e6, mrope_section=[16, 24, 24]),
    ),
    qwen_3_vl=(
        *("qwen3_vl", "Qwen3VLText", "Qwen3VLText", 128),
        dict(rope_theta=5e6, mrope_section=[24, 20, 20]),
    ),
)


@functools.cache
def _recipes():
    section = _MANUAL.read_text().partition("## Rotary positions")[2].partition("\n## ")[0]
    names = dict(np=np, maskattn=maskattn, rngs=nnx.Rngs(0), x=normal(0, 2, 6, 32))
    for block in re.findall(r"^```python\n(.*?)^```$", section, re.DOTALL | re.MULTILINE):
        exec(block, names)
    return names


def _modeling(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


@pytest.mark.slow
class RecipesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.torch = pytest.importorskip("torch")
        self.transformers = pytest.importorskip("transformers")

    def inputs(self, size, *axes):
        """`x [2, 9, 3, size]`, and positions that reach 1000."""
        positions = np.random.default_rng(1).integers(0, 1000, (2, 9, *axes))
        return self.torch.tensor(normal(0, 2, 9, 3, size)), self.torch.tensor(positions)

    def check(self, name, x, positions, expected):
        # A frequency that differs by one float32 rounding moves an angle of 1000 by 1e-4.
        found = _recipes()[name](x.numpy(), positions.numpy())
        np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=5e-4)

    @parameterized.parameters(*_MODELS)
    def test_recipe(self, name):
        model, config, module, size, parameters = _MODELS[name]
        config = getattr(self.transformers, f"{config}Config")(
            hidden_size=4 * size,
            num_attention_heads=4,
            max_position_embeddings=131_072,
            rope_parameters={"rope_type": "default", **parameters},
        )
        theirs = getattr(_modeling(model), f"{module}RotaryEmbedding")(config)
        apply = functools.partial(_modeling(model).apply_rotary_pos_emb, unsqueeze_dim=2)
        x, positions = self.inputs(size)
        if "mrope_section" in parameters:
            _, grid = self.inputs(size, 3)
            self.check(name, x, grid, apply(x, x, *theirs(x, grid.permute(2, 0, 1)))[0])
            self.check(name, x, positions, apply(x, x, *theirs(x, positions.expand(3, -1, -1)))[0])
            return
        self.check(name, x, positions, apply(x, x, *theirs(x, positions))[0])
        # The slowest pairs, which the recipes change most, hardly turn in 1000 tokens.
        np.testing.assert_allclose(_recipes()[name].frequencies, theirs.inv_freq, rtol=1e-6)

    def test_gpt_j(self):
        theirs, (x, positions) = _modeling("gptj"), self.inputs(256)
        sin, cos = theirs.create_sinusoidal_positions(1000, 64)[positions].split(32, -1)
        rotated = theirs.apply_rotary_pos_emb(x[..., :64], sin, cos)
        self.check("gpt_j", x, positions, self.torch.cat([rotated, x[..., 64:]], -1))

    def test_gemma_4(self):
        theirs, (x, positions) = _modeling("gemma4"), self.inputs(512)
        module = theirs.Gemma4TextRotaryEmbedding(self.transformers.Gemma4TextConfig())
        cos, sin = module(x, positions, "full_attention")
        expected = theirs.apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)
        self.check("gemma_4_global", x, positions, expected)


if __name__ == "__main__":
    absltest.main()
