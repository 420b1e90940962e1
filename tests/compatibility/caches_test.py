"""Quantised caches, and caches with holes, that commit f21ba0c stored open whole."""

import functools
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl.testing import absltest, parameterized
from flax import serialization

from tests.compatibility import cache_release as stored
from tests.compatibility import release

FOLDER, LAST = stored.FOLDER, stored.TOKENS[:, stored.PROMPT :]
EXPECTED = serialization.msgpack_restore((FOLDER / "expected.msgpack").read_bytes())
RAW = serialization.msgpack_restore((FOLDER / "flax.msgpack").read_bytes())
SCALE_OF_ONE = dict(key_scale=1, value_scale=1)
_QUICK = "cache_int8_unscaled_rolling"
_IN_CI = (
    "cache_int8_scaled_dense",
    "cache_fp8_unscaled_dense",
    "cache_fp8_scaled_rolling",
    "cache_float32_unscaled_rolling",
    "nnx_int8_unscaled_dense",
    "linen_fp8_scaled_rolling",
)


def upgraded(name):
    """The target that the changelog asks for."""
    had_the_default = "unscaled" in name and "float32" not in name
    return stored.fresh(name, **SCALE_OF_ONE if had_the_default else {})


def from_orbax(name, holder):
    target = {name: release.state(holder)}
    options = ocp.checkpoint_utils.construct_restore_args(target)
    with ocp.PyTreeCheckpointer() as checkpointer:
        args = ocp.args.PyTreeRestore(target, restore_args=options, partial_restore=True)
        return release.with_state(holder, checkpointer.restore(FOLDER / "orbax", args)[name])


def from_flax(name, holder):
    state = serialization.from_state_dict(release.state(holder), RAW[name])
    return release.with_state(holder, state)


@functools.cache
def pickled():
    return pickle.loads((FOLDER / "holders.pickle").read_bytes())


class StoredCachesTest(parameterized.TestCase):
    def assert_goes_on_decoding(self, name, holder):
        """As f21ba0c did for prompts without holes, which its rolling caches' window counted."""
        wanted = EXPECTED[name]["without_holes"]
        np.testing.assert_allclose(
            stored.step(holder, LAST)[0], wanted, 0, 1e-5 * abs(wanted).max()
        )

    def check(self, name):
        leaves = jax.tree.leaves_with_path(RAW[name])
        wanted = {jax.tree_util.keystr(at, simple=True, separator="/"): x for at, x in leaves}
        for holder in (
            from_orbax(name, upgraded(name)),
            from_flax(name, upgraded(name)),
            pickled()[name],
        ):
            arrays = release.arrays(holder)
            self.assertCountEqual(arrays, wanted)
            for path, x in arrays.items():
                np.testing.assert_array_equal(x, wanted[path], path, strict=True)
            self.assert_goes_on_decoding(name, holder)

    def test_it_opens_whole_and_goes_on_decoding(self):
        self.check(_QUICK)

    @parameterized.parameters(*_IN_CI)
    @pytest.mark.long
    def test_so_do_other_dtypes_and_both_layers(self, name):
        self.check(name)

    @parameterized.parameters(x for x in stored.NAMES if x not in (_QUICK, *_IN_CI))
    @pytest.mark.slow
    def test_so_do_all_others(self, name):
        self.check(name)

    @parameterized.parameters(
        "cache_int8_unscaled_dense", "nnx_fp8_unscaled_rolling", "linen_int8_unscaled_rolling"
    )
    @pytest.mark.long
    def test_a_target_that_finds_its_own_scales_never_misreads(self, name):
        with self.assertRaisesRegex(ValueError, "not compatible with the stored shape"):
            from_orbax(name, stored.fresh(name))
        self.assert_goes_on_decoding(name, from_flax(name, stored.fresh(name)))

    def test_a_quantised_target_for_a_cache_without_scales_raises(self):
        cache = from_orbax("cache_float32_unscaled_dense", stored.fresh("cache_int8_scaled_dense"))
        with self.assertRaisesRegex(ValueError, "int8 but has no key_scale"):
            stored.step(cache, LAST)

    def test_a_dense_target_for_a_rolling_cache_raises_or_gives_nan(self):
        name = "cache_float32_unscaled_rolling"
        cache = from_flax(name, stored.fresh(name, window=None))
        query = LAST.reshape(stored.BATCH, 1, stored.HEADS, -1)
        with self.assertRaisesRegex(ValueError, "comes from a rolling cache"):
            cache.attend(query)
        self.assertTrue(np.isnan(jax.jit(type(cache).attend)(cache, query)).all())


if __name__ == "__main__":
    absltest.main()
