"""What a user's type checker sees: every keyword, the type of each result, and a misspelling."""

import importlib.util
import inspect
import pathlib
import re
import subprocess
import sys
import typing

import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from maskattn import linen

_ROOT = pathlib.Path(__file__).parents[2]
_HEADER = """
from typing import assert_type
import jax
from flax import nnx
import maskattn
x: jax.Array
cache: maskattn.KVCache
layer: maskattn.MultiHeadAttention
self_attention: maskattn.linen.SelfAttention
"""
# Each call stops after the name of its last keyword.
_ATTENDS = [
    "maskattn.dot_product_attention(x, x, x, softcap",
    "maskattn.paged_attention(x, x, x, x, x, softcap",
    "maskattn.ring_attention(x, x, x, axis_name='x', softcap",
    "cache.attend(x, softcap",
]
_OTHERS = [
    "maskattn.explain(x, x, x, softcap",
    "maskattn.flax_attention_fn(x, x, x, softcap",
    "maskattn.MultiHeadAttention(1, 1, rngs=nnx.Rngs(0), dropout_rate",
    "maskattn.linen.MultiHeadAttention(1, softcap",
    "maskattn.append_to_pages(x, x, x, x, x, x, key_scale",
    "maskattn.KVCache.create(1, 1, 1, 1, window",
    "layer(x, query_offset",
    "layer.init_cache((1, 1), window",
    "layer.project_kv(x, key_scale",
    "self_attention(x, query_offset",
]


def keywords(function):
    """The names that a type checker lets a call give."""
    names = set()
    for name, p in inspect.signature(function).parameters.items():
        if p.kind is p.VAR_KEYWORD:
            (listed,) = typing.get_args(typing.get_type_hints(function)[name])
            names |= listed.__optional_keys__
        else:
            names.add(name)
    return names


class TypingTest(parameterized.TestCase):
    @pytest.mark.long
    @absltest.skipUnless(importlib.util.find_spec("mypy"), "It needs the lint extra.")
    def test_mypy(self):
        right = [f"{call}=1)" for call in _OTHERS]
        right += [f"assert_type({call}=1), jax.Array)" for call in _ATTENDS]
        both = "tuple[jax.Array, jax.Array]"
        right += [f"assert_type({call}=1, return_residual=True), {both})" for call in _ATTENDS]
        wrong = [f"{call}{end})" for call in _ATTENDS + _OTHERS for end in ("x=1", "='one'")]
        lines = _HEADER.splitlines() + right + wrong
        program = self.create_tempfile("user.py", "\n".join(lines)).full_path
        command = sys.executable, "-m", "mypy", "--follow-imports=silent", program
        report = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True).stdout
        flagged = {lines[int(n) - 1] for n in re.findall(r"user\.py:(\d+): error", report)}
        self.assertSameElements(flagged, wrong, report)

    @parameterized.parameters(
        (maskattn.dot_product_attention,),
        (maskattn.paged_attention,),
        (maskattn.ring_attention,),
        (maskattn.KVCache.attend,),
    )
    def test_overloads_have_every_keyword(self, function):
        self.assertNotEmpty(overloads := typing.get_overloads(function))
        for overload in overloads:
            self.assertEqual(keywords(overload), keywords(function))

    def test_keywords_that_are_handed_on_are_all_named(self):
        attention = keywords(maskattn.dot_product_attention)
        self.assertEqual(keywords(maskattn.explain), attention)
        self.assertEqual(keywords(maskattn.ring_attention) - {"axis_name", "order"}, attention)
        flax = keywords(nnx.MultiHeadAttention.__init__)
        self.assertContainsSubset(flax, keywords(maskattn.MultiHeadAttention.__init__))
        two_inputs = keywords(inspect.unwrap(linen.MultiHeadDotProductAttention.__call__))
        one_input = keywords(inspect.unwrap(linen.SelfAttention.__call__))
        self.assertEqual(two_inputs - one_input, {"inputs_k", "inputs_v", "inputs_kv"})


if __name__ == "__main__":
    absltest.main()
