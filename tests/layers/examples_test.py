"""The examples with real weights. They need the `compare` extra, and download four models."""

import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

from maskattn import masks

ROOT = pathlib.Path(__file__).parents[2]
# As `python SCRIPT ...`, where importing PyTorch or transformers raises.
WITHOUT_TORCH = """
import os, runpy, sys
sys.modules.update(torch=None, transformers=None)
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def require(extra):
    packages = ["huggingface_hub", "safetensors", "tokenizers"]
    for package in packages + ["torch", "transformers"] * (extra == "compare"):
        pytest.importorskip(package, reason=f'Needs {package}: pip install ".[{extra}]".')


def run_example(name, *arguments, torch, status=0):
    require("compare" if torch else "examples")
    python = [sys.executable] if torch else [sys.executable, "-c", WITHOUT_TORCH]
    command = [*python, ROOT / "examples" / name, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.slow
class WithoutTorchTest(parameterized.TestCase):
    def test_finetune_learns_its_documents(self):
        output = run_example("finetune.py", torch=False)
        print(output)
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
        self.assertLess(losses[-1], losses[0] / 10, output)
        self.assertIn("The capital of Veldmark is Orrin", output)
        self.assertIn("Veldmark exports lamp oil", output)

    def test_gpt2(self):
        output = run_example("gpt2.py", "The Eiffel Tower is in the city of", "Hello", torch=False)
        self.assertEqual(output.count(': agrees with "xla"'), 1, output)

    def test_t5(self):
        self.assertIn(': agrees with "xla"', run_example("t5.py", torch=False))

    def test_t5_translates(self):
        self.assertIn("Das Haus ist wunderbar.", run_example("t5.py", "--translate", torch=False))

    @parameterized.parameters("float32", "bfloat16")
    def test_generate(self, dtype):
        arguments = "What is the capital of France?", "--new-tokens", "8", "--dtype", dtype
        self.assertIn("Paris", run_example("generate.py", *arguments, torch=False))

    @parameterized.parameters("generate.py", "gpt2.py", "t5.py")
    def test_compare_names_its_extra(self, name):
        self.assertIn('".[compare]"', run_example(name, "--compare", torch=False, status=2))


@pytest.mark.slow
class CompareTest(parameterized.TestCase):
    @parameterized.parameters("float16", "bfloat16")
    def test_gpt2_has_the_logits_of_transformers(self, half):
        output = run_example("gpt2.py", "--compare", "--half", half, torch=True)
        self.assertEqual(output.count(": agrees with transformers"), 3, output)

    def test_t5_has_the_logits_and_gradients_of_transformers(self):
        output = run_example("t5.py", "--compare", torch=True)
        self.assertEqual(output.count(": agrees with transformers"), 2, output)

    def test_t5_translates_with_the_tokens_of_transformers(self):
        output = run_example("t5.py", "--compare", "--translate", torch=True)
        self.assertIn("Das Haus ist wunderbar.", output)
        self.assertEqual(output.count("the same as those of transformers"), 3, output)

    def test_generate_has_the_tokens_of_transformers(self):
        output = run_example("generate.py", "--compare", "--new-tokens", "16", torch=True)
        self.assertRegex(output, r"pages reused: [1-9].*compilations: 1,.*and decoding: [1-9]")
        self.assertIn("Paris", output)
        self.assertIn("greedy tokens are those of transformers", output)


@pytest.mark.slow
@pytest.mark.optimised
class FinetuneLogitsTest(absltest.TestCase):
    """The model of finetune.py beside `transformers`, which runs each document alone."""

    TOLERANCE = 1e-3  # In float32, for logits of up to about 30.

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        require("compare")
        import torch
        import transformers

        from examples import finetune

        cls.example, cls.model = finetune, finetune.load_model(finetune.MODEL, jnp.float32)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(finetune.MODEL, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(finetune.MODEL)
        cls.documents = tokenizer(list(finetune.DOCUMENTS[:3]))["input_ids"]
        with torch.no_grad():
            inputs = [torch.tensor([document]) for document in cls.documents]
            outputs = [theirs(tokens, labels=tokens) for tokens in inputs]
        cls.logits = [output.logits[0].numpy() for output in outputs]
        cls.losses = [output.loss.item() for output in outputs]

    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    def assert_close(self, found, expected):
        print(f"Largest logit error: {np.abs(found - expected).max():.2g}")
        np.testing.assert_allclose(found, expected, rtol=0, atol=self.TOLERANCE)

    def test_packed_documents(self):
        batch = self.example.pack(self.documents, 40)
        tokens, ids, positions = batch.swapaxes(0, 1)
        self.assertEqual([set(row) for row in ids.tolist()], [{0, 1, -1}, {2, -1}])

        @nnx.jit
        def run(model):
            logits = model(tokens, mask=masks.segments(ids), input_positions=positions)
            return logits, self.example.loss_fn(model, batch)

        logits, loss = run(self.model)
        self.assert_close(np.asarray(logits)[ids >= 0], np.concatenate(self.logits))
        targets = [len(document) - 1 for document in self.documents]
        np.testing.assert_allclose(loss, np.average(self.losses, weights=targets), rtol=1e-5)

    def test_left_padded_steps_through_the_cache(self):
        longest, steps = max(map(len, self.documents)), 3
        padded = np.array([[-1] * (longest - len(d)) + d for d in self.documents])
        prompts = padded[:, :-steps]
        self.assertTrue((prompts < 0).any())
        self.model.blocks.attention.init_cache((*padded.shape, self.model.embed.features))
        found = [self.example.next_logits(self.model, prompts.clip(0), prompts >= 0)]
        found += [self.example.next_logits(self.model, x[:, None]) for x in padded.T[-steps:]]
        self.assert_close(np.stack(found, 1), np.stack([x[-steps - 1 :] for x in self.logits]))


if __name__ == "__main__":
    absltest.main()
