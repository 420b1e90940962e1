"""`vmap` with arrays that its members share: right values, and no copy for each member."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import maskattn
from benchmarks import offline
from tests import conformance_cases as cases
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests.sharding_harness import make_mesh
from tests.tiers import FAMILIES

_MEMBERS = 3
_CASE = cases.Case(
    36,
    40,
    (2,),
    N=2,
    Dk=16,
    mask=lambda rng: twins.window(rng.integers(5, 30), 2) & twins.padding(key=rng.random(40) < 0.8),
    bias=(2, 36, 40),
    data=dict(query_offset=4),
)


def _members(mapped):
    """Calls that differ in the `mapped` arguments and in their cotangents."""
    first, *_ = draws = [_CASE.inputs(seed) for seed in range(_MEMBERS)]
    mixed = lambda own, shared: {n: own[n] if n in mapped else x for n, x in shared.items()}
    return [
        oracle.Inputs(
            mixed(x.arrays, first.arrays),
            mixed(x.data, first.data),
            {},
            x.cotangents,
            (x if "mask" in mapped else first).allowed,
        )
        for x in draws
    ]


def _stack(*trees):
    return jax.tree.map(lambda *xs: np.stack(xs), *trees)


def _plain(attend):
    return attend


def _ring(attend):
    """With sharded sequences on an automatic axis."""

    def run(arrays, data):
        split = lambda x: jax.lax.with_sharding_constraint(x, P(None, "y"))
        return attend(arrays | {n: split(arrays[n]) for n in ("query", "key", "value")}, data)

    return run


@pytest.mark.conformance
class _Values(parameterized.TestCase):
    __test__ = False

    def check(self, *mapped, around=_plain):
        members = _members(mapped)
        expected = [oracle.expect(x) for x in members]
        arrays, data = (
            {n: _stack(*(x[n] for x in xs)) if n in mapped else xs[0][n] for n in xs[0]}
            for xs in ([x.arrays for x in members], [x.data for x in members])
        )
        axes = tuple({n: 0 if n in mapped else None for n in x} for x in (arrays, data))
        attend = around(functools.partial(oracle.attend, self.implementation(), ()))

        @jax.jit
        def run(arrays, data, cotangents):
            forward = lambda x: jax.vmap(attend, axes)(x, data)
            both = lambda x, data, d: oracle.with_gradients(lambda x: attend(x, data), x, d)
            each = jax.vmap(both, (*axes, 0))(arrays, data, cotangents)
            return forward(arrays), each, oracle.with_gradients(forward, arrays, cotangents)

        cotangents = _stack(*(x.cotangents for x in members))
        forward, vmap_of_grad, grad_of_vmap = jax.device_get(run(arrays, data, cotangents))
        for name in arrays.keys() - mapped:
            got = grad_of_vmap.pop(name).astype(float)
            wanted = sum(x.values[name] for x in expected)
            tolerance = sum(x.tolerances[name] for x in expected)
            np.testing.assert_allclose(got, wanted, 0, tolerance, err_msg=name, strict=True)
        for results in {}, forward, grad_of_vmap:
            for n, member in enumerate(expected):
                member.check({name: x[n] for name, x in (vmap_of_grad | results).items()})

    def test_only_queries_are_mapped(self):
        self.check("query")

    @pytest.mark.long
    @pytest.mark.slow_on("mma")
    def test_only_keys_and_values_are_mapped(self):
        self.check("key", "value")

    @pytest.mark.long
    @pytest.mark.slow_on(*FAMILIES)
    def test_only_the_bias_is_mapped(self):
        self.check("bias")

    @pytest.mark.long
    @pytest.mark.slow_on(*FAMILIES)
    def test_only_the_mask_is_mapped(self):
        self.check("mask")

    @pytest.mark.slow_on("mma")
    def test_each_members_gradient_of_its_query_alone(self):
        members = _members(("query",))
        arrays, data = members[0].arrays, members[0].data
        attend = functools.partial(oracle.attend, self.implementation(), (), data=data)
        both = functools.partial(oracle.with_gradients, lambda own: attend(arrays | own))
        own = _stack(*((dict(query=x.arrays["query"]), x.cotangents) for x in members))
        for got, member in zip(np.asarray(jax.jit(jax.vmap(both))(*own)["query"]), members):
            expected = oracle.expect(member)
            wanted, tolerance = expected.values["query"], expected.tolerances["query"]
            np.testing.assert_allclose(got.astype(float), wanted, 0, tolerance)

    def test_page_pools_are_shared(self):
        rng, lengths = np.random.default_rng(0), np.array([[32], [17], [5]])
        query = rng.normal(size=(_MEMBERS, 1, 1, 2, 64)).astype(cases.BF16)
        pools = rng.normal(size=(2, 6, 16, 1, 64)).astype(cases.BF16)
        tables = rng.permutation(6).reshape(_MEMBERS, 1, 2)
        attend = functools.partial(maskattn.paged_attention, implementation=self.implementation())
        outputs = jax.jit(jax.vmap(attend, (0, None, None, 0, 0)))(query, *pools, tables, lengths)
        for q, table, length, output in zip(query, tables, lengths, np.asarray(outputs)):
            key, value = pools[:, table].reshape(2, 1, 32, 1, 64)
            case = cases.Case(1, 32, N=2, data=dict(key_value_seq_lengths=length))
            expected = oracle.expect(case.inputs().replace(query=q, key=key, value=value))
            wanted, tolerance = expected.values["output"], expected.tolerances["output"]
            np.testing.assert_allclose(output.astype(float), wanted, 0, tolerance)


@pytest.mark.xla
class XlaTest(_Values):
    __test__ = True
    implementation = staticmethod(lambda: "xla")

    @pytest.mark.long
    def test_only_queries_are_mapped_in_a_ring(self):
        with jax.set_mesh(make_mesh(1, 2, "auto")):
            self.check("query", around=_ring)

    @pytest.mark.slow
    def test_only_keys_and_values_are_mapped_in_a_ring(self):
        with jax.set_mesh(make_mesh(1, 2, "auto")):
            self.check("key", "value", around=_ring)


@pytest.mark.wgmma
class Sm90Test(_Values):
    __test__ = True
    implementation = staticmethod(kernel_variants.SM90.implementation)


@pytest.mark.mma
class MmaTmaTest(_Values):
    __test__ = True
    implementation = staticmethod(kernel_variants.MMA_TMA.implementation)


_MIB = 2**20
_QUERIES, _KEYS = (64, 1, 4, 8, 128), (1, 2**15, 8, 128)  # In float32, K and V take 256 MiB.


def _forward(attend, query, key, value):
    return jax.vmap(attend, (0, None, None))(query, key, value)


def _grad_of_vmap(attend, *arrays):
    return jax.grad(lambda x: _forward(attend, *x).astype(float).sum())(arrays)


def _vmap_of_the_querys_grad(attend, *arrays):
    return _forward(jax.grad(lambda *x: attend(*x).astype(float).sum()), *arrays)


# With the scratch that each may take, in units of K and V. A copy for each member would be 64.
_PASSES = dict(
    forward=(_forward, 1.25), grad=(_grad_of_vmap, 4), query_grad=(_vmap_of_the_querys_grad, 4)
)
_xla = functools.partial(maskattn.dot_product_attention, implementation="xla")


def _scratch(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def _array(shape, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


class ScratchTest(parameterized.TestCase):
    """Compiled, and never run."""

    @parameterized.parameters(*_PASSES)
    @pytest.mark.long
    def test_shared_keys_and_values(self, name):
        transform, bound = _PASSES[name]
        arrays = map(_array, (_QUERIES, _KEYS, _KEYS))
        scratch = _scratch(functools.partial(transform, _xla), *arrays)
        self.assertLessEqual(scratch, bound * 256 * _MIB)

    @parameterized.product(name=("forward", "grad"), split=("heads", "sequence", "ring_attention"))
    @pytest.mark.long
    def test_shared_keys_and_values_on_four_devices(self, name, split):
        (transform, bound), attend, mesh = _PASSES[name], _xla, make_mesh(1, 4)
        spec = P(None, None, "y") if split == "heads" else P(None, "y")
        if split == "ring_attention":
            ring = functools.partial(maskattn.ring_attention, axis_name="y", implementation="xla")
            attend = jax.shard_map(ring, in_specs=spec, out_specs=spec)
        query = _array(_QUERIES, sharding=jax.NamedSharding(mesh, P(None, *spec)))
        key = _array(_KEYS, sharding=jax.NamedSharding(mesh, spec))
        with jax.set_mesh(mesh):
            scratch = _scratch(functools.partial(transform, attend), query, key, key)
        # A ring also holds the parcel that leaves and the one that arrives.
        self.assertLessEqual(scratch, (bound if split == "heads" else bound + 2.5) * 64 * _MIB)

    @parameterized.parameters(*_PASSES)
    @pytest.mark.long
    def test_shared_keys_and_values_on_an_h100(self, name):
        offline.skip_unless_available()
        transform, bound = _PASSES[name]
        query, key = (_array(x, jnp.bfloat16) for x in (_QUERIES, (1, 2**16, 8, 128)))
        attend = functools.partial(maskattn.dot_product_attention, implementation="pallas")
        fn = functools.partial(transform, attend)
        report = offline.compile_in_worker("h100", fn, query, key, key)
        self.assertLessEqual(report.memory.temp_bytes, bound * 256 * _MIB)

    @parameterized.parameters("query", "bias", "mask")
    @pytest.mark.long
    def test_another_shared_array(self, name):
        """It has 2**24 entries, far more than all that the 64 members have of their own."""
        T, S, Dk = (2**12, 8, 2**12) if name == "query" else (2**12, 2**12, 1)
        shapes = dict(query=(T, 1, Dk), key=(64, S, 1, Dk), value=(64, S, 1, 1))
        arrays = {n: _array(x) for n, x in shapes.items()}
        arrays |= dict(bias=_array((T, S))) if name == "bias" else {}
        data = dict(mask=_array((T, S), bool)) if name == "mask" else {}
        axes = {n: 0 if n in ("key", "value") else None for n in arrays}
        loss = lambda x, data: jax.vmap(lambda x: _xla(**x, **data), (axes,))(x).sum()
        scratch = _scratch(jax.value_and_grad(loss), arrays, data)
        self.assertLessEqual(scratch, 4 * 2**24 * (1 if name == "mask" else 4))

    def test_shared_page_pools(self):
        pool, table = _array((2**11, 16, 8, 128)), _array((64, 1, 2**11), jnp.int32)
        attend = functools.partial(maskattn.paged_attention, implementation="xla")
        fn, lengths = jax.vmap(attend, (0, None, None, 0, 0)), _array((64, 1), jnp.int32)
        scratch = _scratch(fn, _array(_QUERIES), pool, pool, table, lengths)
        self.assertLessEqual(scratch, 320 * _MIB)


if __name__ == "__main__":
    absltest.main()
