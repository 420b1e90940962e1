"""`autotune`: times kernel configurations for one call on this GPU, and returns the fastest."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._api import attention, dispatch
from maskattn._api import call as calls
from maskattn._api.options import Keywords, Options, Shaped, StoredKV, check_keywords
from maskattn._base import checks
from maskattn._config import Pallas
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._problem.masks import Mask
from maskattn._sharding import explicit
from maskattn.pallas import kinds

# (queries, keys, pipeline stages). The kernels reject those that they cannot build or fit.
FORWARD_TILES = tuple(itertools.product((64, 128, 192, 256), (32, 64, 128, 256), (1, 2, 3, 4)))
BACKWARD_TILES = tuple(itertools.product((32, 64, 128), (64, 128), (1, 2, 3)))

_NOISE = 1.02  # A config must be this much faster to displace an earlier one, such as the default.
_PRUNE = 1.5  # A family or grid is not tuned if its default is this much slower than the best.
_ROUNDS, _ROUND_S, _MAX_CALLS = 3, 0.05, 100
_TOLERANCE = {2: 2.0**-6, 4: 2.0**-11}  # Relative error per row, by itemsize, as in the self-check.


class Timing(NamedTuple):
    config: Pallas
    backward: bool  # Whether forward plus backward was timed.
    seconds: float  # Infinite if the config was dropped.
    note: str = ""  # Why it was dropped, or empty.


def autotune(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    bias: Shaped | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    backward: bool = True,
    return_residual: bool = False,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Pallas:
    """Times kernel configurations for a call on this GPU, and returns the fastest correct one.

    It tries each family, the no-loop and persistent grids, the tiles of both passes, and dQ by
    atomics or by its own kernel. That takes minutes, mostly compiling. Nothing is stored: pass the
    result as `implementation`. Call it outside `jit`.

    Args:
      query: An array or a `jax.ShapeDtypeStruct`. Only its shape and dtype matter.
      key: As `query`.
      value: As `query`.
      bias: An array, or a `jax.ShapeDtypeStruct` for a random one.
      mask: A typical mask, since the work depends on its values.
      backward: Times the output together with dQ, dK and dV. False times the forward pass alone.
      return_residual: Has no effect: the kernels write the log-sum-exp either way.
      return_stats: Has no effect: its one store per row is not timed.
      **keywords: Those of `dot_product_attention`. Fields that a `Pallas` given as `implementation`
        sets are kept, so `Pallas(reproducible=True)` tunes the reproducible backward pass.

    Raises:
      RuntimeError: Without an NVIDIA GPU, or if no configuration gives correct results.
      ValueError: If the kernels cannot serve the call.
    """
    check_keywords("autotune", keywords, Keywords)
    Options(return_residual=return_residual, return_stats=return_stats).wants_stats()  # Checks.
    options = Options(bias, mask, **keywords)  # type: ignore[arg-type]
    search = AutotuneSearch(query, key, value, options, checks.static_bool("backward", backward))
    from tqdm import auto as tqdm

    with tqdm.tqdm(desc="maskattn.autotune", unit="config") as bar:
        for _ in search:
            bar.total = search.total
            bar.update()
    return search.best().config


class AutotuneSearch:
    """For each family and grid, finds the best forward tiles, and then the best backward pass."""

    def __init__(
        self, query: Shaped, key: Shaped, value: Shaped, options: Options, backward: bool
    ) -> None:
        given = options.implementation
        if given not in (None, "pallas", "cudnn") and not isinstance(given, Pallas):
            raise ValueError(
                f'autotune tunes the kernels, so implementation must be None, "pallas" or a '
                f"maskattn.Pallas(...), got {given!r}"
            )
        leaves = jax.tree.leaves((query, key, value, options))
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise TypeError("autotune runs the call; use it outside of jit, grad and vmap")
        self.default = given if isinstance(given, Pallas) else Pallas()
        _require_gpu(self.default)
        self.backward, self.options = backward, explicit.on_host(options)
        seeds = iter(jax.random.split(jax.random.key(0), 5))
        self.arrays = [_random(next(seeds), x) for x in (query, key, value)]
        if isinstance(options.bias, jax.ShapeDtypeStruct):
            bias = _random(next(seeds), options.bias)
            self.options = dataclasses.replace(self.options, bias=bias)
        self.call = calls.check(self.arrays[0], StoredKV(*self.arrays[1:]), self.options)
        if dispatch.select(self.call, self.default).name != "pallas":
            raise ValueError("autotune needs at least one query and one key, got none")
        shape = *self.arrays[0].shape[:-1], self.arrays[2].shape[-1]
        self.arrays.append(jax.random.normal(next(seeds), shape, self.arrays[0].dtype))  # dO.
        self.total = 0  # The number of configs planned so far.
        self._finalists: list[Timing] = []  # The candidates for `best`.
        self._by_kernels: dict[object, Timing] = {}

    def __iter__(self) -> Iterator[Timing]:
        """Times one config after another. The first is the default."""
        self.total = len(bases := self._base_configs())
        self._finalists = yield from self._time_all(bases, self.backward)
        bound = _PRUNE * _best(self._finalists).seconds
        bases = [x.config for x in self._finalists if x.seconds <= bound or x.note]
        plans = [(self._forward_configs(x), self._backward_configs(x)) for x in bases]
        self.total += sum(len(configs) for plan in plans for configs in plan)
        for forward_configs, backward_configs in plans:
            best = _best((yield from self._time_all(forward_configs, False)))
            if not self.backward:
                self._finalists.append(best)
            elif best.note:
                self.total -= len(backward_configs)
            else:
                tiles = best.config.forward_tiles
                configs = [dataclasses.replace(x, forward_tiles=tiles) for x in backward_configs]
                self._finalists += yield from self._time_all(configs, True)

    def best(self) -> Timing:
        if (best := _best(self._finalists)).note:
            raise RuntimeError(
                "autotune found no choice of kernels with correct results. The default was dropped "
                f'because {self._finalists[0].note}. Pass implementation="xla", run `python -m '
                "maskattn.selfcheck`, and paste its output into a bug report."
            )
        return best

    def _time_all(
        self, configs: list[Pallas], backward: bool
    ) -> Generator[Timing, None, list[Timing]]:
        timings = []
        for config in configs:
            timings.append(self._time(config, backward))
            yield timings[-1]
        return timings

    def _base_configs(self) -> list[Pallas]:
        """The default, and then each family on each of its grids, with default tiles."""
        may_persist = any(x != "mma" for x in self._families(self.default)[: 1 + self.backward])
        grids = (False, True) if may_persist and self.default.persistent is None else ()
        bases = [self.default, *(dataclasses.replace(self.default, persistent=x) for x in grids)]
        if may_persist and self.default.family is None:
            bases.append(dataclasses.replace(self.default, family="mma"))
        return [config for config in bases if self._families(config)]

    def _forward_configs(self, base: Pallas) -> list[Pallas]:
        tiles = FORWARD_TILES if base.forward_tiles is None else ()
        return self._variants(base, [dict(forward_tiles=x) for x in tiles])

    def _backward_configs(self, base: Pallas) -> list[Pallas]:
        """Each tile size, with dQ summed by atomics and with the reproducible dQ kernel."""
        tiles = (None, *BACKWARD_TILES) if base.backward_tiles is None else (base.backward_tiles,)
        modes = sorted({base.reproducible, True})
        changes = [dict(reproducible=mode, backward_tiles=x) for mode in modes for x in tiles]
        return self._variants(base, changes) if self.backward else []

    def _variants(self, base: Pallas, changes: list[Any]) -> list[Pallas]:
        """`base`, and each change of it that runs on the same kernel families."""
        configs = dict.fromkeys([base, *(dataclasses.replace(base, **x) for x in changes)])
        families = self._families(base)
        return [config for config in configs if self._families(config) == families]

    def _families(self, config: Pallas) -> tuple[str, ...]:
        """The families of the two passes, or () if the kernels reject `config`."""
        try:
            kernels: Any = dispatch.select(self.call, config).unwrapped
            return kernels.families(self.call.without_mask)[:2]
        except ValueError:
            return ()

    def _time(self, config: Pallas, backward: bool) -> Timing:
        """Configs that launch the same kernels share one measurement."""
        try:
            with kinds.recording() as launched:
                build = self._trace(config, self.arrays, backward)
        except Exception as error:  # Mosaic rejects some tiles, while tracing or compiling.
            return Timing(config, backward, math.inf, _describe(error))
        # A pass from `jit`'s cache records no launch. Then only the config identifies the kernels.
        is_recorded = {kind.is_backward for kind in launched} == {False, backward}
        key = (tuple(launched) if is_recorded else config), backward
        if key not in self._by_kernels:
            self._by_kernels[key] = Timing(config, backward, *self._measure(build, backward))
        return self._by_kernels[key]._replace(config=config)

    def _measure(self, build: Callable[[], Callable[[], Any]], backward: bool) -> tuple[float, str]:
        try:
            run = build()
        except Exception as error:
            return math.inf, _describe(error)
        expected, tolerances = self._expected
        errors = _errors(run(), expected[: 4 if backward else 1])
        for name, relative, bound in zip(("output", "dQ", "dK", "dV"), errors, tolerances):
            if not relative <= bound:
                return math.inf, f"its {name} is off by {float(relative):.2g} of a row's norm"
        return seconds_per_call(run), ""

    @functools.cached_property
    def _expected(self) -> tuple[Any, list[float]]:
        """The results of "xla" in full float32, and the tolerance of each.

        That is `_TOLERANCE`, or twice the error of "xla" in the call's dtype if that is larger, as
        it can be under very sharp weights.
        """
        with jax.default_matmul_precision("highest"):
            wide = [x.astype(jnp.float32) for x in self.arrays]
            expected = self._trace("xla", wide, self.backward, precision=None)()()
        xla_errors = _errors(self._trace("xla", self.arrays, self.backward)()(), expected)
        least = _TOLERANCE[self.arrays[0].dtype.itemsize]
        return expected, [max(least, 2 * float(error)) for error in xla_errors]

    def _trace(
        self, implementation: Pallas | str, arrays: list[jax.Array], backward: bool, **changes: Any
    ) -> Callable[[], Callable[[], Any]]:
        """Traces the call. Returns `build`, which compiles it and returns a function to run it."""
        options = dataclasses.replace(self.options, implementation=implementation, **changes)
        leaves, tree = jax.tree.flatten(options)
        # As constants, a mask's arrays would let XLA constant-fold the schedule.
        data = {n: jnp.asarray(x) for n, x in enumerate(leaves) if getattr(x, "ndim", 0)}

        def call(data: dict[int, jax.Array], q: Any, k: Any, v: Any, d_output: Any) -> Any:
            options = jax.tree.unflatten(tree, [data.get(n, x) for n, x in enumerate(leaves)])
            attend = lambda q, k, v: attention.attend(q, StoredKV(k, v), options)
            if not backward:
                return (attend(q, k, v),)
            output, vjp = jax.vjp(attend, q, k, v)
            return output, *vjp(d_output)

        traced = jax.jit(call).trace(data, *arrays)
        return lambda: functools.partial(traced.lower().compile(), data, *arrays)


def seconds_per_call(run: Callable[[], Any]) -> float:
    """The best of a few rounds of back-to-back calls, so that dispatch overlaps the GPU's work."""

    def of_round(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / count

    count = min(math.ceil(_ROUND_S / of_round(1)), _MAX_CALLS)
    return min(of_round(count) for _ in range(_ROUNDS))


def _require_gpu(config: Pallas) -> None:
    need = "autotune times the kernels on an NVIDIA GPU"
    if config.interpret:
        raise RuntimeError(f"{need}, so it cannot use Pallas(interpret=True).")
    if GpuIdentity.current() is None:
        raise RuntimeError(f"{need}, but JAX's default device is not one, or is compile-only.")


def _best(timings: list[Timing]) -> Timing:
    return functools.reduce(lambda a, b: b if b.seconds * _NOISE < a.seconds else a, timings)


@jax.jit
def _errors(results: tuple[jax.Array, ...], expected: tuple[jax.Array, ...]) -> list[jax.Array]:
    """Each result's largest row error, over max(that row's norm, the mean row norm)."""

    def largest(got: jax.Array, exact: jax.Array) -> jax.Array:
        sizes = jnp.linalg.norm(exact, axis=-1)
        mean = sizes.sum() / jnp.maximum(jnp.count_nonzero(sizes), 1).astype(sizes.dtype)
        errors = jnp.linalg.norm(got.astype(exact.dtype) - exact, axis=-1)
        return jnp.where(errors == 0, 0, errors / jnp.maximum(sizes, mean)).max()

    return list(map(largest, results, expected))


def _random(seed: jax.Array, like: Any) -> Any:
    """Normal samples shaped like a float array. Anything else is left for `calls.check`."""
    if not hasattr(like, "dtype") or not jnp.issubdtype(like.dtype, jnp.floating):
        return like
    return jax.random.normal(seed, like.shape, jax.dtypes.canonicalize_dtype(like.dtype))


def _describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}: {first_line:.200}"
