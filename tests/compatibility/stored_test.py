"""Checkpoints and pickles that release 0.1 wrote open whole, and decoding goes on from them."""

import functools
import pickle

import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl.testing import absltest, parameterized
from flax import serialization

import maskattn
from tests.compatibility import release

FOLDER = release.FOLDER / "0.1"
EXPECTED = serialization.msgpack_restore((FOLDER / "expected.msgpack").read_bytes())


@functools.cache
def opened(form):
    """Each cache and layer, by its name."""
    if form == "pickle":
        return pickle.loads((FOLDER / "holders.pickle").read_bytes())
    holders = {name: release.fresh(name) for name in release.NAMES}
    target = {name: release.state(holder) for name, holder in holders.items()}
    if form == "flax":
        states = serialization.from_bytes(target, (FOLDER / "flax.msgpack").read_bytes())
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            states = checkpointer.restore(FOLDER / "orbax", target)
    return {name: release.with_state(holders[name], states[name]) for name in holders}


class StoredTest(parameterized.TestCase):
    @parameterized.parameters(*release.NAMES)
    @pytest.mark.long
    def test_it_opens_whole_and_goes_on_decoding(self, name):
        stored, wanted = EXPECTED[name]["arrays"], EXPECTED[name]["next_output"]
        for form in "orbax", "flax", "pickle":
            holder = opened(form)[name]
            arrays = release.arrays(holder)
            self.assertCountEqual(arrays, stored, form)
            for path, x in arrays.items():
                np.testing.assert_array_equal(x, stored[path], f"{form}: {path}", strict=True)

            output, _ = release.step(holder, release.TOKENS[:, release.PROMPT :])
            self.assertEqual(output.dtype, wanted.dtype)
            # In bfloat16, two implementations may differ by a rounding of the largest entry.
            largest = np.abs(np.float32(wanted)).max()
            atol = largest * (2**-7 if wanted.dtype.itemsize == 2 else 1e-5)
            np.testing.assert_allclose(
                np.float32(output), np.float32(wanted), 0, atol, err_msg=form
            )

    @pytest.mark.lower_bound
    def test_a_pickled_layer_keeps_its_kernels(self):
        kernels = opened("pickle")["nnx_dense"].implementation
        self.assertEqual(kernels, maskattn.Pallas("sm90", interpret=True))


if __name__ == "__main__":
    absltest.main()
