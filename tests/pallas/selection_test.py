"""Which kernel, which tiles and which grid a shape gets."""

import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import Pallas
from maskattn.pallas import interpreter
from maskattn.pallas.kernels.decode import DecodeKernel
from tests import kernel_variants
from tests import mask_twins as twins
from tests.conformance_cases import Case
from tests.pallas.kernels_test import check, chosen_kernels, shapes


class ShortSequenceTest(parameterized.TestCase):
    @parameterized.product(
        [
            dict(batch=256, queries=64, keys=64, group=1, is_decode=False),
            dict(batch=512, queries=49, keys=49, group=1, is_decode=False),
            dict(batch=256, queries=32, keys=257, group=1, is_decode=False),
            dict(batch=1, queries=32, keys=4096, group=1, is_decode=True),
            dict(batch=256, queries=8, keys=64, group=4, is_decode=True),
            dict(batch=256, queries=1, keys=64, group=1, is_decode=True),
        ],
        arch=("sm80", "sm90", "sm100"),
    )
    def test_the_decode_kernel_needs_a_group_to_pack_or_keys_to_split(
        self, arch, batch, queries, keys, group, is_decode
    ):
        query = shapes(64, batch=batch, queries=queries, heads=12)[0]
        _, key, value = shapes(64, batch=batch, keys=keys, heads=12 // group)
        kernel = chosen_kernels(arch, (query, key, value))[0]
        self.assertEqual(isinstance(kernel, DecodeKernel), is_decode)

    @parameterized.parameters("sm90", "sm89")
    @pytest.mark.long
    def test_a_window_of_49_tokens_on_the_forward_kernel(self, arch):
        case = Case(49, 49, (2,), N=2, K=2, Dk=32, mask=lambda _: twins.lengths(key=[49, 20]))
        with interpreter.count_reads() as launches:
            check(Pallas(arch, True), case)
        self.assertStartsWith(launches[0].name, "maskattn_forward_")


class PaddedWorkTest(parameterized.TestCase):
    @parameterized.parameters(
        ((64, 64), 64, (64, 64, 1), (64, 128, 3)),
        ((64, 64), 197, (128, 128, 4), (128, 128, 2)),
        ((64, 64), 384, (192, 128, 3), (128, 128, 2)),
        ((64, 64), 512, (128, 128, 4), (128, 128, 2)),
        ((64, 64), 2048, (192, 128, 3), (128, 128, 2)),
        ((192, 128), 2048, (128, 128, 2), (64, 64, 2)),
        ((192, 192), 2048, (128, 64, 2), (64, 64, 2)),
    )
    def test_an_h100s_tiles(self, sizes, length, forward, backward):
        chosen = chosen_kernels("sm90", shapes(*sizes, batch=64, queries=length, keys=length))
        self.assertEqual([kernel.tiles for kernel in chosen], [forward, backward])

    def test_256_queries_over_384_keys_take_no_padded_product(self):
        query, key = (jnp.ones((1, n, 1, 64), jnp.bfloat16) for n in (256, 384))
        with interpreter.count_reads() as launches:
            maskattn.dot_product_attention(query, key, key, implementation=Pallas("sm90", True))
        work = [m * n * k * c for x in launches for (_, m, n, k), c in x.matmuls.items()]
        self.assertEqual(sum(work), 2 * 256 * 384 * 64)

    @pytest.mark.gpu
    @pytest.mark.long
    def test_head_sizes_192_and_128(self):
        case = Case(250, 250, Dk=192, Dv=128, mask=lambda _: twins.causal())
        check(kernel_variants.SM90.implementation(), case)


if __name__ == "__main__":
    absltest.main()
