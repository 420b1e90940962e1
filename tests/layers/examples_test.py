"""The examples with real weights. They need the `examples` extra, and download three models."""

import importlib.util
import os
import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.slow
class ExamplesTest(parameterized.TestCase):
    def run_example(self, name, *arguments):
        for package in ("torch", "transformers"):
            if importlib.util.find_spec(package) is None:
                self.skipTest(f'Needs {package}: pip install ".[examples]".')
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    @parameterized.parameters("float16", "bfloat16")
    def test_gpt2_has_the_logits_of_transformers(self, half):
        output = self.run_example("gpt2.py", "--half", half)
        self.assertEqual(output.count(": agrees with transformers"), 3, output)

    def test_t5_has_the_logits_and_gradients_of_transformers(self):
        output = self.run_example("t5.py")
        self.assertEqual(output.count(": agrees with transformers"), 2, output)

    def test_t5_translates_with_the_tokens_of_transformers(self):
        output = self.run_example("t5.py", "--translate")
        self.assertIn("Das Haus ist wunderbar.", output)
        self.assertEqual(output.count("the same as those of transformers"), 3, output)

    def test_generate_has_the_tokens_of_transformers(self):
        output = self.run_example("generate.py", "--new-tokens", "16")
        self.assertRegex(output, r"pages reused: [1-9].*compilations: 1,.*and decoding: [1-9]")
        self.assertIn("Paris", output)
        self.assertIn("greedy tokens are those of transformers", output)


if __name__ == "__main__":
    absltest.main()
