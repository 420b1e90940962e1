"""The package's shape: imports point one way, and JAX's private names stay in two places."""

import ast
import functools
import graphlib
import pathlib
import sys
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import maskattn

_ROOT = pathlib.Path(maskattn.__file__).parents[1]
_TREES = {
    ".".join(path.relative_to(_ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in _ROOT.glob("maskattn/**/*.py")
}
# Each may import those after it. `_config` is no folder, since released pickles name it.
_ORDER = """selfcheck _selfcheck maskattn linen _layers _cache _api _sharding _transforms
    _firstuse _backends pallas masks scores _problem _math _config _processes _base""".split()  # noqa: SIM905
_MAY_KNOW_JAX = "maskattn._base.compat", "maskattn._base.mosaic", "maskattn.pallas.interpreter"


def _imports(tree):
    """The dotted name of each, also inside functions and for type checkers only."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "A relative import would escape these tests."
            yield from (f"{node.module}.{x.name}" for x in node.names)


def _own_imports(tree):
    names = (x for x in _imports(tree) if x.split(".")[0] == "maskattn")
    return {x if x in _TREES else x.rpartition(".")[0] for x in names}


def _rank(module):
    return _ORDER.index(module.split(".")[:2][-1])


@functools.cache
def _own_names():
    """What the package, named tuples and `os` define."""
    names = {"_replace", "_asdict", "_fields", "_make", "_exit"}
    for node in (node for tree in _TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return names


def _liberties(tree, own_names):
    """Private names of other packages, version numbers, and probes for what a module has."""
    is_private = lambda name: name.startswith("_") and not name.endswith("__")
    is_foreign = lambda name: is_private(name) and name not in own_names
    from_jax = [x.split(".") for x in _imports(tree) if x.split(".")[0] in ("jax", "jaxlib")]
    yield from (".".join(x) for x in from_jax if x[0] == "jaxlib" or any(map(is_private, x)))
    modules = {"jax", "jnp", "pl", "plgpu", "mgpu", *(x[-1] for x in from_jax)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            found = is_foreign(node.attr) or node.attr.startswith("__version")
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("hasattr", "getattr"):
            found = ast.unparse(node.args[0]).split(".")[0] in modules
        else:
            found = isinstance(node, ast.keyword) and is_foreign(node.arg or "")
        if found:
            yield ast.unparse(node)


class ImportTest(parameterized.TestCase):
    def test_imports_point_down(self):
        pairs = [(module, x) for module, tree in _TREES.items() for x in _own_imports(tree)]
        self.assertIn(("maskattn._api.dispatch", "maskattn.pallas.backend"), pairs)
        self.assertEmpty([pair for pair in pairs if _rank(pair[0]) > _rank(pair[1])])

    @parameterized.parameters("if TYPE_CHECKING:", "def f():")
    def test_deferred_imports_count(self, header):
        tree = ast.parse(f"{header}\n    from maskattn._cache.kv_cache import KVCache")
        self.assertEqual(_own_imports(tree), {"maskattn._cache.kv_cache"})

    def test_no_module_is_in_a_cycle(self):
        graph = {module: _own_imports(tree) for module, tree in _TREES.items()}
        self.assertCountEqual(graphlib.TopologicalSorter(graph).static_order(), _TREES)

    def test_only_compat_and_the_interpreter_know_jaxs_private_names_and_versions(self):
        own = _own_names()
        modules = (module for module in _TREES if not module.startswith(_MAY_KNOW_JAX))
        self.assertEmpty([(name, x) for name in modules for x in _liberties(_TREES[name], own)])

    @parameterized.parameters(
        "from jax._src import core",
        "import jaxlib.mlir",
        "x.sharding._to_xla_hlo_sharding(2)",
        "jax.__version_info__ < (0, 12)",
        "hasattr(plgpu, 'store')",
        "Array(_is_signed=None)",
    )
    def test_the_search_for_them_finds(self, code):
        self.assertNotEmpty(list(_liberties(ast.parse(code), _own_names())))


class OneDeviceTest(parameterized.TestCase):
    def folders_entered(self, devices):
        """By dense attention under `grad` and `vmap`, and by paged attention."""
        x, files = np.ones((2, 16, 1, devices), np.float32), set()
        loss = lambda x: maskattn.dot_product_attention(x, x, x, is_causal=True).sum()
        paged = lambda x: maskattn.paged_attention(x, x, x, np.array([[0], [1]]), np.full(2, 16))
        previous = sys.getprofile()
        with mock.patch.object(jax, "device_count", return_value=devices):
            sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            try:
                jax.eval_shape(lambda x: (jax.vmap(jax.grad(loss))(x), paged(x)), x)
            finally:
                sys.setprofile(previous)
        return {pathlib.Path(x).parent.name for x in files if x.startswith(str(_ROOT / "maskattn"))}

    @parameterized.parameters(1, 2)
    def test_only_a_call_with_several_devices_enters_sharding(self, devices):
        folders = self.folders_entered(devices)
        self.assertContainsSubset({"_api", "_transforms", "_backends"}, folders)
        self.assertEqual("_sharding" in folders, devices > 1)


if __name__ == "__main__":
    absltest.main()
