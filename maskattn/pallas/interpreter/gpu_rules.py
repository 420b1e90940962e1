"""The interpreter's rules for loads, stores, TMA, `cp.async`, mbarriers, `mma` and `wgmma`.

A rule reads an equation once and returns its `Effect`. Except in `cp.async`, data moves as soon as
an asynchronous instruction is issued: any access that could tell the difference is a race.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from maskattn.pallas.interpreter import memory
from maskattn.pallas.interpreter.block import Coroutine, Warpgroup
from maskattn.pallas.interpreter.lax_rules import REDUCTIONS
from maskattn.pallas.interpreter.memory import AccessKind, Box, Epoch, KernelFault, Mode, Site
from maskattn.pallas.interpreter.views import Args, RefView, placeholders, views

type Effect = Callable[[Warpgroup, Args], Any]  # Runs an equation. A coroutine, if it may block.
type Rule = Callable[[Any, Site], Effect]  # Takes an equation.

_LOAD = AccessKind("load", Mode.READ)
_STORE = AccessKind("store", Mode.WRITE)
_ATOMIC = AccessKind("atomic", Mode.ATOMIC)
_WGMMA = AccessKind("wgmma", Mode.READ, "wgmma_wait", async_proxy=True)
_TMA_LOAD_READ = AccessKind("copy_gmem_to_smem", Mode.READ, "barrier_wait", in_order=False)
_TMA_LOAD_WRITE = AccessKind("copy_gmem_to_smem", Mode.WRITE, "barrier_wait", async_proxy=True)
_CP_ASYNC_READ = AccessKind("copy_gmem_to_smem", Mode.READ, "wait_gmem_to_smem")
_CP_ASYNC_WRITE = AccessKind("copy_gmem_to_smem", Mode.WRITE, "wait_gmem_to_smem")
_TMA_STORE_READ, _TMA_STORE_WRITE, _TMA_REDUCE = (
    AccessKind("copy_smem_to_gmem", mode, "wait_smem_to_gmem", async_proxy=True)
    for mode in (Mode.READ, Mode.WRITE, Mode.ATOMIC)
)

# OpenBLAS runs larger matmuls on threads that spin: up to 100 times slower on a busy machine.
_MAX_SERIAL_MNK = 1 << 18


def _copy(window: np.ndarray) -> Any:
    return window.copy() if window.ndim else window[()]


def _reduction(name: str) -> np.ufunc:
    if name not in REDUCTIONS:
        raise NotImplementedError(f"the reduction {name!r}")
    return REDUCTIONS[name]


def _at_run_time(fn: Callable[[Any, Site, Warpgroup, Args], Any]) -> Rule:
    """A rule that has nothing to prepare: `fn(params, site, wg, args)` is its effect."""
    return lambda eqn, site: functools.partial(fn, eqn.params, site)


def predicated(eqn: Any, effect: Effect) -> Effect:
    if not eqn.params.get("has_user_predicate"):
        return effect
    return lambda wg, args: effect(wg, args) if args[-1] else None


def _load(eqn: Any, site: Site) -> Effect:
    (view,) = views(site, eqn.params["tree"])
    return lambda wg, args: _copy(view.access(wg, args, _LOAD))


def _swap(eqn: Any, site: Site) -> Effect:
    (view,) = views(site, eqn.params["tree"], first_leaf=2)

    def swap(wg: Warpgroup, args: Args) -> Any:
        window = view.access(wg, args, _STORE)
        old = _copy(window)
        window[...] = args[1]
        return old

    return swap


def _atomic(eqn: Any, site: Site) -> Effect:
    ref, transforms, value = eqn.params["args_tree"].unflatten(placeholders(eqn))
    view = RefView(site, ref.position, transforms)
    reduce = _reduction(eqn.params["atomic_type"].name.lower())

    def atomic(wg: Warpgroup, args: Args) -> None:
        window = view.access(wg, args, _ATOMIC)
        reduce(window, args[value.position], out=window)

    return atomic


def _inline_mgpu(eqn: Any, site: Site) -> Effect:
    """Runs the function's NumPy twin. A ref is loaded, or with no result added to atomically."""
    twin = getattr(eqn.params["mgpu_fn"], "interpreted", None)
    if twin is None:
        raise NotImplementedError("the primitive inline_mgpu without an `interpreted` attribute")
    count = eqn.params["pytree_args"].num_leaves
    transforms = eqn.params["pytree_ref_transforms"].unflatten(placeholders(eqn)[count:])[0]
    if transforms is None:
        return lambda wg, args: twin(*args)
    view, kind = RefView(site, 0, transforms), _LOAD if eqn.outvars else _ATOMIC
    return lambda wg, args: twin(view.access(wg, args, kind), *args[1:count])


def _barrier_arrive(eqn: Any, site: Site) -> Effect:
    (view,) = views(site, eqn.params["transforms_treedef"])
    return predicated(eqn, lambda wg, args: view.barrier(args).arrive(wg, site))


def _barrier_wait(eqn: Any, site: Site) -> Effect:
    (view,) = views(site, eqn.params["transforms_treedef"])

    def wait(wg: Warpgroup, args: Args) -> Coroutine[Args]:
        yield from view.barrier(args).wait(wg, site)
        return ()

    return wait


def _check_tile_alignment(gmem: RefView, smem: RefView, args: Args) -> None:
    """TMA addresses GMEM in units of the SMEM buffer's tiling, so cannot start inside a unit."""
    box = gmem.unchecked_box(args)
    transforms = args[smem.position].transforms[smem.member]
    tiling = next((x.tiling for x in transforms if hasattr(x, "tiling")), ())
    for dim, tile in zip(reversed(gmem.dims), reversed(tiling)):
        if box[dim][0] % tile:
            raise KernelFault(
                f"a copy of {args[gmem.position].name}{memory.show(box)} is misaligned: it must "
                f"start at a multiple of the SMEM tiling {tiling}.\n  at {gmem.site}"
            )


def _check_store_is_clipped(dst: RefView, args: Args, clipped: Box) -> None:
    """A contiguous store compiles to a flat copy, which only the end of the array cuts short."""
    buffer, box = args[dst.position], dst.unchecked_box(args)
    shape, sizes = buffer.data.shape, [stop - start for start, stop in box]
    outermost = next((dim for dim, size in enumerate(sizes) if size > 1), len(sizes))
    if box == clipped or tuple(sizes[outermost + 1 :]) != shape[outermost + 1 :]:
        return
    offset = sum(start * math.prod(shape[dim + 1 :]) for dim, (start, _) in enumerate(box))
    copied = min(math.prod(sizes), buffer.data.size - offset) if offset >= 0 else 0
    if max(copied, 0) != math.prod(stop - start for start, stop in clipped):
        why = "a contiguous copy_smem_to_gmem from untiled SMEM is not clipped by row"
        raise dst.out_of_bounds(args, f"its shape is {shape}, and {why}")


def _copy_gmem_to_smem(eqn: Any, site: Site) -> Effect:
    params = eqn.params
    if params["collective_axes"]:
        raise NotImplementedError("a collective copy")
    trees = params["src_transforms_treedef"], params["dst_transforms_treedef"]
    if not params["has_barrier"]:
        return predicated(eqn, _cp_async(*views(site, *trees)))
    src, dst, barrier = views(site, *trees, params["barrier_transforms_treedef"])
    oob_mode = "ZEROS" if params["oob_mode"] is None else params["oob_mode"].name

    def tma_load(wg: Warpgroup, args: Args) -> None:
        if oob_mode == "PROMISE_IN_BOUNDS":
            src.box(args)
        _check_tile_alignment(src, dst, args)
        box, in_bounds = src.clip(args)
        ended: list[Epoch] = []
        source = src.access(wg, args, _TMA_LOAD_READ, ended, box)
        target = dst.access(wg, args, _TMA_LOAD_WRITE, ended)
        barrier.barrier(args).arrive(wg, site, ended=ended)
        if source.shape != target.shape:
            target[...] = 0 if oob_mode == "ZEROS" else memory.uninitialised((), target.dtype)
        target[in_bounds] = source

    return predicated(eqn, tma_load)


def _cp_async(src: RefView, dst: RefView) -> Effect:
    def cp_async(wg: Warpgroup, args: Args) -> None:
        group = wg.issue("cp.async")
        source = src.access(wg, args, _CP_ASYNC_READ, group.ended)
        target = dst.access(wg, args, _CP_ASYNC_WRITE, group.ended)
        group.deliver = lambda: np.copyto(target, source)

    return cp_async


def _copy_smem_to_gmem(eqn: Any, site: Site) -> Effect:
    params = eqn.params
    src, dst = views(site, params["src_transforms_treedef"], params["dst_transforms_treedef"])
    reduce = None if params["reduction_op"] is None else _reduction(params["reduction_op"])
    kind = _TMA_STORE_WRITE if reduce is None else _TMA_REDUCE

    def tma_store(wg: Warpgroup, args: Args) -> None:
        _check_tile_alignment(dst, src, args)
        group = wg.uncommitted_stores
        box, in_bounds = dst.clip(args)
        if reduce is None and not args[src.position].transforms[src.member]:
            _check_store_is_clipped(dst, args, box)
        source = src.access(wg, args, _TMA_STORE_READ, group.source_read)[in_bounds]
        target = dst.access(wg, args, kind, group.ended, box)
        target[...] = source if reduce is None else reduce(target, source)

    issue = predicated(eqn, tma_store)

    def issue_and_commit(wg: Warpgroup, args: Args) -> None:
        issue(wg, args)
        wg.commit_stores()  # A false predicate still commits a group, an empty one.

    return issue_and_commit if params["commit_group"] else issue


def wait_for(instruction: str) -> Rule:
    return lambda eqn, site: (
        lambda wg, _: wg.wait(instruction, eqn.params.get("n", 0), eqn.params.get("wait_read_only"))
    )


def matmul_add(wg: Warpgroup, instruction: str, acc: Any, a: Any, b: Any) -> np.ndarray:
    (m, k), n = a.shape, b.shape[1]
    wg.block.counts.matmuls[instruction, m, n, k] += 1
    wide = np.promote_types(acc.dtype, np.float32) if acc.dtype.kind == "f" else acc.dtype
    rows = math.gcd(m, 1 << max((_MAX_SERIAL_MNK // (n * k)).bit_length() - 1, 1))
    row_groups = a.astype(wide, order="C").reshape(-1, rows, k)
    product = (row_groups @ np.ascontiguousarray(b.astype(wide))).reshape(m, n)
    product += acc
    return product.astype(acc.dtype, copy=False)


def _wgmma(eqn: Any, site: Site) -> Effect:
    acc, lhs, rhs = views(site, *(eqn.params[f"{x}_transforms_tree"] for x in ("acc", "a", "b")))

    def wgmma(wg: Warpgroup, args: Args) -> None:
        group = wg.issue("wgmma")
        accumulator, a = args[:2]
        if not isinstance(a, np.ndarray):
            a = lhs.access(wg, args, _WGMMA, group.ended)
        b = rhs.access(wg, args, _WGMMA, group.ended)
        window = acc.window(accumulator, acc.box(args))
        window[...] = matmul_add(wg, "wgmma", window, a, b)
        accumulator.last_wgmma = memory.Access(_WGMMA, wg.index, site, group.ended)

    return wgmma


def _accumulator_load(params: Any, site: Site, wg: Warpgroup, args: Args) -> np.ndarray:
    if params["wait_n"] is not None:
        wg.wait("wgmma", params["wait_n"])
    args[0].require_idle("read", site)
    return args[0].data.copy()


def _accumulator_store(params: Any, site: Site, wg: Warpgroup, args: Args) -> Any:
    accumulator, value = args
    accumulator.require_idle("assigned", site)
    accumulator.data[...] = value
    return value


def _axis_index(params: Any, site: Site, wg: Warpgroup, args: Args) -> np.int32:
    if (name := params["axis_name"]) not in wg.axes:
        raise KernelFault(f"{name!r} is not a grid or thread axis.\n  at {site}")
    return wg.axes[name]


def _multiple_of(params: Any, site: Site, wg: Warpgroup, args: Args) -> Any:
    for divisor in params["values"]:
        if (args[0] % divisor).any():
            raise KernelFault(f"{args[0]} is not a multiple_of {divisor}.\n  at {site}")
    return args[0]


def _debug_print(params: Any, site: Site, wg: Warpgroup, args: Args) -> None:
    values = list(args)
    for position, value in params["static_args"]:
        values.insert(position, value)
    print(params["fmt"].format(*values))


RULES: dict[str, Rule] = {
    "get": _load,
    "load": _load,
    "swap": _swap,
    "store": _swap,
    "mgpu_atomic_store": _atomic,
    "inline_mgpu": _inline_mgpu,
    "barrier_arrive": _barrier_arrive,
    "barrier_wait": _barrier_wait,
    "commit_smem": lambda eqn, site: lambda wg, _: wg.commit_smem(),
    "commit_group": lambda eqn, site: lambda wg, _: wg.commit_stores(),
    "copy_gmem_to_smem": _copy_gmem_to_smem,
    "copy_smem_to_gmem": _copy_smem_to_gmem,
    "wait_gmem_to_smem": wait_for("cp.async"),
    "wait_smem_to_gmem": wait_for("tma_store"),
    "mma": lambda eqn, site: lambda wg, args: matmul_add(wg, "mma", *args),
    "wgmma_ref": _wgmma,
    "wgmma_wait": wait_for("wgmma"),
    "wgmma_accumulator_deref": _at_run_time(_accumulator_load),
    "wgmma_accumulator_store": _at_run_time(_accumulator_store),
    "axis_index": _at_run_time(_axis_index),
    "multiple_of": _at_run_time(_multiple_of),
    "debug_print": _at_run_time(_debug_print),
    **dict.fromkeys(("print_layout", "set_max_registers"), _at_run_time(lambda *_: None)),
}
