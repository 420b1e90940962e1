"""The backward pass of a `vmap` whose members share K and V is one launch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import Pallas
from maskattn.pallas import interpreter
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests.conformance_cases import Case


def _gradients(config, query, key, value):
    attend = functools.partial(maskattn.dot_product_attention, implementation=config)
    output, pull_back = jax.vjp(jax.vmap(attend, (0, None, None)), query, key, value)
    return pull_back(output)


class SharedKeysTest(parameterized.TestCase):
    @parameterized.parameters(
        (kernel_variants.SM90, ("key", "value"), 136),
        (kernel_variants.SM100, ("key", "query"), 130),
        (kernel_variants.MMA_CP_ASYNC, ("key", "value"), 130),
    )
    @pytest.mark.gpu
    @pytest.mark.long
    def test_the_members_gradients_add_up(self, variant, shared, length):
        case = Case(length, length, N=2, mask=lambda _: twins.causal())
        first, second = case.inputs(0), case.inputs(1)
        members = first, second.replace(**{name: first.arrays[name] for name in shared})
        axes = {name: None if name in shared else 0 for name in first.arrays}
        stack = lambda *trees: jax.tree.map(lambda *xs: np.stack(xs), *trees)
        arrays = stack(*(x.arrays for x in members)) | {n: first.arrays[n] for n in shared}
        attend = functools.partial(oracle.attend, variant.implementation(), (), data=first.data)
        run = functools.partial(oracle.with_gradients, jax.vmap(attend, (axes,)))
        with interpreter.count_reads() as launches:
            found = jax.device_get(jax.jit(run)(arrays, stack(*(x.cotangents for x in members))))
        self.assertLessEqual(sum("_backward_" in x.name for x in launches), 1)
        expected = [oracle.expect(x) for x in members]
        for name in shared:
            wanted = sum(x.values[name] for x in expected)
            tolerance = sum(x.tolerances[name] for x in expected)
            got = found.pop(name).astype(float)
            np.testing.assert_allclose(got, wanted, 0, tolerance, err_msg=name, strict=True)
        for name, stacked in found.items():
            for got, member in zip(stacked.astype(float), expected, strict=True):
                np.testing.assert_allclose(got, member.values[name], 0, member.tolerances[name])

    def check_launches(self, target, size, length, reproducible=False):
        offline.skip_unless_available()
        key = jax.ShapeDtypeStruct((2, length, 4, size), jnp.bfloat16)
        query = jax.ShapeDtypeStruct((8, *key.shape), key.dtype)
        run = functools.partial(_gradients, Pallas(reproducible=reproducible))
        report = offline.compile_in_worker(target, run, query, key, key)
        self.assertEqual("while" in report.launches, reproducible)

    @parameterized.parameters(("h100", 128, 512), ("l4", 32, 197))
    @pytest.mark.long
    def test_there_is_no_loop(self, *call):
        self.check_launches(*call)

    @parameterized.product(
        target=("h100", "b200", "a100", "rtx5090"), size=(24, 72, 256), length=(197, 512)
    )
    @pytest.mark.slow
    def test_on_other_cards_and_sizes(self, **call):
        self.check_launches(**call)

    @pytest.mark.slow
    def test_a_reproducible_sum_takes_the_members_in_turn(self):
        self.check_launches("h100", 64, 256, reproducible=True)


if __name__ == "__main__":
    absltest.main()
