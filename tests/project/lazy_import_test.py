"""`import maskattn` leaves Flax out until a name that needs it is used."""

import pathlib
import subprocess
import sys

from absl.testing import absltest

_PROGRAM = """
import sys

import maskattn

assert set(maskattn.__all__) <= set(dir(maskattn))
assert not hasattr(maskattn, "MultiheadAttention")
maskattn.dot_product_attention, maskattn.paged_attention, maskattn.masks.causal()
assert "flax" not in sys.modules

cache = maskattn.KVCache.create(1, 4, 1, 1)
assert "flax.nnx" not in sys.modules
from flax import serialization
assert serialization.from_bytes(cache, serialization.to_bytes(cache)).capacity == 4

import jax
from flax import linen
x = jax.numpy.ones((1, 2, 4))
plugged = linen.MultiHeadDotProductAttention(2, attention_fn=maskattn.flax_attention_fn)
for module in maskattn.linen.SelfAttention(2, decode=True, scale=0.5), plugged:
    run = lambda: module.init_with_output(jax.random.key(0), x, sow_weights=True)[0]
    assert jax.eval_shape(run).shape == x.shape
assert "flax.nnx" not in sys.modules

from maskattn import *
from flax import nnx
assert issubclass(MultiHeadAttention, nnx.MultiHeadAttention)
assert all(globals()[name] is getattr(maskattn, name) for name in maskattn.__all__)
"""


class LazyImportTest(absltest.TestCase):
    def test_flax_loads_when_a_layer_or_cache_is_first_named(self):
        root = pathlib.Path(__file__).parents[2]
        run = subprocess.run([sys.executable, "-c", _PROGRAM], cwd=root, capture_output=True)
        self.assertEqual(run.returncode, 0, run.stderr.decode())


if __name__ == "__main__":
    absltest.main()
