"""What Mosaic GPU's loads, stores, copies, barriers and matrix products do in the interpreter.

A rule looks at an equation once and returns its `Effect`. Data moves when an operation is issued,
unless a rule says otherwise: any access that could tell the difference is a fault.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from maskattn.pallas.interpreter import memory
from maskattn.pallas.interpreter.block import Barrier, Coroutine, Group, Warpgroup
from maskattn.pallas.interpreter.lax_rules import REDUCTIONS
from maskattn.pallas.interpreter.memory import Access, Box, Epoch, KernelFault, Mode, Operation
from maskattn.pallas.interpreter.views import View, placeholders, views

type Args = Sequence[Any]
type Effect = Callable[[Warpgroup, Args], Any]  # Runs an equation. A coroutine, if it may block.
type Rule = Callable[[Any, object], Effect]  # Of an equation and its source line.

_LOAD = Operation("load", Mode.READ)
_STORE = Operation("store", Mode.WRITE)
_ATOMIC = Operation("atomic", Mode.ATOMIC)
_WGMMA = Operation("wgmma", Mode.READ, "wgmma_wait", async_proxy=True)
_TMA_LOAD_READ = Operation("copy_gmem_to_smem", Mode.READ, "barrier_wait", in_order=False)
_TMA_LOAD_WRITE = Operation("copy_gmem_to_smem", Mode.WRITE, "barrier_wait", async_proxy=True)
_CP_ASYNC_READ = Operation("copy_gmem_to_smem", Mode.READ, "wait_gmem_to_smem")
_CP_ASYNC_WRITE = Operation("copy_gmem_to_smem", Mode.WRITE, "wait_gmem_to_smem")
_TMA_STORE_READ = Operation("copy_smem_to_gmem", Mode.READ, "wait_smem_to_gmem", async_proxy=True)
_TMA_STORE_WRITE = Operation("copy_smem_to_gmem", Mode.WRITE, "wait_smem_to_gmem", async_proxy=True)
_TMA_REDUCE = Operation("copy_smem_to_gmem", Mode.ATOMIC, "wait_smem_to_gmem", async_proxy=True)

# OpenBLAS hands larger products to threads that spin, and is then up to 100 times slower on a
# busy machine.
_MAX_SERIAL_PRODUCT = 1 << 18


def touch(
    thread: Warpgroup,
    args: Args,
    view: View,
    operation: Operation,
    site: object,
    ended: Iterable[Epoch] | None = None,
    box: Box | None = None,
) -> np.ndarray:
    """Checks and records an access, and returns its memory. By default it ends at once."""
    buffer = args[view.position]
    box = view.box(args, site) if box is None else box
    ended = [thread.tick()] if ended is None else ended
    buffer.record(view.stored(box), Access(operation, thread.index, site, ended), thread.clock)
    return view.window(buffer, box)


def _value(window: np.ndarray) -> Any:
    return window.copy() if window.ndim else window[()]


def _reduction(name: str) -> np.ufunc:
    if name != "add" and name not in REDUCTIONS:
        raise NotImplementedError(f"the reduction {name!r}")
    return REDUCTIONS.get(name, np.add)


def _at_run_time(fn: Callable[[Any, object, Warpgroup, Args], Any]) -> Rule:
    """A rule that has nothing to prepare: `fn(params, site, thread, args)` is its effect."""
    return lambda eqn, site: functools.partial(fn, eqn.params, site)


def predicated(eqn: Any, effect: Effect) -> Effect:
    if not eqn.params.get("has_user_predicate"):
        return effect
    return lambda thread, args: effect(thread, args) if args[-1] else None


# Plain accesses.


def _load(eqn: Any, site: object) -> Effect:
    (view,) = views(eqn, eqn.params["tree"])
    return lambda thread, args: _value(touch(thread, args, view, _LOAD, site))


def _swap(eqn: Any, site: object) -> Effect:
    (view,) = views(eqn, eqn.params["tree"], first_leaf=2)

    def swap(thread: Warpgroup, args: Args) -> Any:
        window = touch(thread, args, view, _STORE, site)
        old = _value(window)
        window[...] = args[1]
        return old

    return swap


def _atomic(eqn: Any, site: object) -> Effect:
    ref, transforms, value = eqn.params["args_tree"].unflatten(placeholders(eqn))
    view = View(eqn, ref.position, transforms)
    reduce = _reduction(eqn.params["atomic_type"].name.lower())

    def atomic(thread: Warpgroup, args: Args) -> None:
        window = touch(thread, args, view, _ATOMIC, site)
        reduce(window, args[value.position], out=window)

    return atomic


def _inline_mgpu(eqn: Any, site: object) -> Effect:
    """Runs the function's NumPy twin. A first argument that is a ref is read, or else added to."""
    twin = getattr(eqn.params["mgpu_fn"], "interpreted", None)
    if twin is None:
        raise NotImplementedError("the primitive inline_mgpu")
    count = eqn.params["pytree_args"].num_leaves
    transforms = eqn.params["pytree_ref_transforms"].unflatten(placeholders(eqn)[count:])[0]
    if transforms is None:
        return lambda thread, args: twin(*args)
    view, operation = View(eqn, 0, transforms), _LOAD if eqn.outvars else _ATOMIC
    return lambda thread, args: twin(touch(thread, args, view, operation, site), *args[1:count])


# Barriers.


def barrier_at(view: View, args: Args, site: object) -> Barrier:
    return args[view.position].data[tuple(start for start, _ in view.box(args, site))]


def _barrier_arrive(eqn: Any, site: object) -> Effect:
    (view,) = views(eqn, eqn.params["transforms_treedef"])
    return predicated(eqn, lambda thread, args: barrier_at(view, args, site).arrive(thread, site))


def _barrier_wait(eqn: Any, site: object) -> Effect:
    (view,) = views(eqn, eqn.params["transforms_treedef"])
    arrives_first = eqn.primitive.name == "barrier_arrive_and_wait"

    def wait(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        barrier = barrier_at(view, args, site)
        if arrives_first:
            barrier.arrive(thread, site)
        yield from barrier.wait(thread, site)
        return ()

    return wait


# Copies.


def _check_tile_alignment(gmem: View, smem: View, args: Args, site: object) -> None:
    """TMA addresses global memory in the tiles of shared memory, and cannot start inside one."""
    box = gmem.unchecked_box(args)
    named = args[smem.position].transforms[smem.member]
    tiling = next((x.tiling for x in named if hasattr(x, "tiling")), ())
    for dim, tile in zip(reversed(gmem.dims), reversed(tiling), strict=False):
        if box[dim][0] % tile:
            raise KernelFault(
                f"a copy of {args[gmem.position].name}{memory.show(box)} is misaligned: it must "
                f"start at a multiple of the shared memory's tiling {tiling}.\n  at {site}"
            )


def _check_store_is_clipped(dst: View, args: Args, clipped: Box, site: object) -> None:
    """A contiguous store compiles to a flat copy, which only the end of the array cuts short."""
    buffer, box = args[dst.position], dst.unchecked_box(args)
    shape, sizes = buffer.data.shape, [stop - start for start, stop in box]
    outermost = next((dim for dim, size in enumerate(sizes) if size > 1), len(sizes))
    if box == clipped or tuple(sizes[outermost + 1 :]) != shape[outermost + 1 :]:
        return
    offset = sum(start * math.prod(shape[dim + 1 :]) for dim, (start, _) in enumerate(box))
    copied = min(math.prod(sizes), buffer.data.size - offset) if offset >= 0 else 0
    if max(copied, 0) != math.prod(stop - start for start, stop in clipped):
        raise KernelFault(
            f"{buffer.name}{memory.show(box)} is out of bounds: its shape is {shape}, and a "
            f"contiguous copy_smem_to_gmem from untiled memory is not clipped by row.\n  at {site}"
        )


def _copy_gmem_to_smem(eqn: Any, site: object) -> Effect:
    params = eqn.params
    if params["collective_axes"]:
        raise NotImplementedError("a collective copy")
    trees = params["src_transforms_treedef"], params["dst_transforms_treedef"]
    if not params["has_barrier"]:
        return predicated(eqn, _cp_async(*views(eqn, *trees), site=site))
    src, dst, barrier = views(eqn, *trees, params["barrier_transforms_treedef"])
    oob_mode = "ZEROS" if params["oob_mode"] is None else params["oob_mode"].name

    def tma_load(thread: Warpgroup, args: Args) -> None:
        if oob_mode == "PROMISE_IN_BOUNDS":
            src.box(args, site)
        _check_tile_alignment(src, dst, args, site)
        box, part = src.clip(args, site)
        ended: list[Epoch] = []
        source = touch(thread, args, src, _TMA_LOAD_READ, site, ended, box)
        target = touch(thread, args, dst, _TMA_LOAD_WRITE, site, ended)
        barrier_at(barrier, args, site).arrive(thread, site, copy=ended)
        if source.shape != target.shape:
            target[...] = 0 if oob_mode == "ZEROS" else memory.unwritten((), target.dtype)
        target[part] = source

    return predicated(eqn, tma_load)


def _cp_async(src: View, dst: View, *, site: object) -> Effect:
    def cp_async(thread: Warpgroup, args: Args) -> None:
        group = Group()
        source = touch(thread, args, src, _CP_ASYNC_READ, site, group.ended)
        target = touch(thread, args, dst, _CP_ASYNC_WRITE, site, group.ended)
        group.deliver = lambda: np.copyto(target, source)
        thread.loads.append(group)

    return cp_async


def _copy_smem_to_gmem(eqn: Any, site: object) -> Effect:
    params = eqn.params
    src, dst = views(eqn, params["src_transforms_treedef"], params["dst_transforms_treedef"])
    reduce = None if params["reduction_op"] is None else _reduction(params["reduction_op"])
    operation = _TMA_STORE_WRITE if reduce is None else _TMA_REDUCE

    def tma_store(thread: Warpgroup, args: Args) -> None:
        _check_tile_alignment(dst, src, args, site)
        group = thread.uncommitted_stores
        box, part = dst.clip(args, site)
        if reduce is None and not args[src.position].transforms[src.member]:
            _check_store_is_clipped(dst, args, box, site)
        source = touch(thread, args, src, _TMA_STORE_READ, site, group.read)[part]
        target = touch(thread, args, dst, operation, site, group.ended, box)
        target[...] = source if reduce is None else reduce(target, source)

    issue = predicated(eqn, tma_store)

    def issue_and_commit(thread: Warpgroup, args: Args) -> None:
        issue(thread, args)
        thread.commit_stores()  # A false predicate still commits a group, an empty one.

    return issue_and_commit if params["commit_group"] else issue


def _wait_smem_to_gmem(params: Any, site: object, thread: Warpgroup, args: Args) -> None:
    if params["wait_read_only"]:
        thread.wait_for_store_reads(params["n"])
    else:
        thread.wait(thread.stores, params["n"])


# Matrix products.


def multiply_add(thread: Warpgroup, instruction: str, acc: Any, a: Any, b: Any) -> np.ndarray:
    (m, k), n = a.shape, b.shape[1]
    thread.block.launch.products[instruction, m, n, k] += 1
    wide = np.promote_types(acc.dtype, np.float32) if acc.dtype.kind == "f" else acc.dtype
    rows = math.gcd(m, 1 << max((_MAX_SERIAL_PRODUCT // (n * k)).bit_length() - 1, 1))
    strips = a.astype(wide, order="C").reshape(-1, rows, k)
    product = (strips @ np.ascontiguousarray(b.astype(wide))).reshape(m, n)
    product += acc
    return product.astype(acc.dtype, copy=False)


def _wgmma(eqn: Any, site: object) -> Effect:
    acc, lhs, rhs = views(eqn, *(eqn.params[f"{x}_transforms_tree"] for x in ("acc", "a", "b")))

    def wgmma(thread: Warpgroup, args: Args) -> None:
        group = Group()
        accumulator, a = args[:2]
        if not isinstance(a, np.ndarray):
            a = touch(thread, args, lhs, _WGMMA, site, group.ended)
        b = touch(thread, args, rhs, _WGMMA, site, group.ended)
        window = acc.window(accumulator, acc.box(args, site))
        window[...] = multiply_add(thread, "wgmma", window, a, b)
        accumulator.last_product = Access(_WGMMA, thread.index, site, group.ended)
        thread.products.append(group)

    return wgmma


def _accumulator_load(params: Any, site: object, thread: Warpgroup, args: Args) -> np.ndarray:
    if params["wait_n"] is not None:
        thread.wait(thread.products, params["wait_n"])
    args[0].require_idle("read", site)
    return args[0].data.copy()


def _accumulator_store(params: Any, site: object, thread: Warpgroup, args: Args) -> Any:
    accumulator, value = args
    accumulator.require_idle("assigned", site)
    accumulator.data[...] = value
    return value


# The rest.


def _axis_index(params: Any, site: object, thread: Warpgroup, args: Args) -> np.int32:
    if (name := params["axis_name"]) not in thread.axes:
        raise KernelFault(f"{name!r} is not a grid or thread axis.\n  at {site}")
    return thread.axes[name]


def _multiple_of(params: Any, site: object, thread: Warpgroup, args: Args) -> Any:
    for divisor in params["values"]:
        if (args[0] % divisor).any():
            raise KernelFault(f"{args[0]} is not a multiple_of {divisor}.\n  at {site}")
    return args[0]


def _debug_print(params: Any, site: object, thread: Warpgroup, args: Args) -> None:
    values = list(args)
    for position, value in params["static_args"]:
        values.insert(position, value)
    print(params["fmt"].format(*values))


_WITHOUT_EFFECT = "async_prefetch", "print_layout", "set_max_registers"

RULES: dict[str, Rule] = {
    "get": _load,
    "load": _load,
    "swap": _swap,
    "store": _swap,
    "mgpu_atomic_store": _atomic,
    "inline_mgpu": _inline_mgpu,
    "barrier_arrive": _barrier_arrive,
    "barrier_wait": _barrier_wait,
    "barrier_arrive_and_wait": _barrier_wait,
    "commit_smem": lambda eqn, site: lambda thread, _: thread.commit_smem(),
    "commit_group": lambda eqn, site: lambda thread, _: thread.commit_stores(),
    "copy_gmem_to_smem": _copy_gmem_to_smem,
    "copy_smem_to_gmem": _copy_smem_to_gmem,
    "wait_gmem_to_smem": lambda eqn, site: lambda wg, _: wg.wait(wg.loads, eqn.params["n"]),
    "wait_smem_to_gmem": _at_run_time(_wait_smem_to_gmem),
    "mma": lambda eqn, site: lambda thread, args: multiply_add(thread, "mma", *args),
    "wgmma_ref": _wgmma,
    "wgmma_wait": lambda eqn, site: lambda wg, _: wg.wait(wg.products, eqn.params["n"]),
    "wgmma_accumulator_deref": _at_run_time(_accumulator_load),
    "wgmma_accumulator_store": _at_run_time(_accumulator_store),
    "axis_index": _at_run_time(_axis_index),
    "multiple_of": _at_run_time(_multiple_of),
    "debug_print": _at_run_time(_debug_print),
    **dict.fromkeys(_WITHOUT_EFFECT, _at_run_time(lambda *_: None)),
}
