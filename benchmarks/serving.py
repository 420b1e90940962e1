"""An inference engine's step over pages: its launches, scratch, reads and bandwidth."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from benchmarks import cases, decode, machine_code, offline, peers, skipping
from benchmarks.cases import OURS
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock
from maskattn.pallas import interpreter, kinds

_PAGE_SIZE = 64
_TILE_ROWS = 128  # Of a query tile of a prefill chunk.
_SCALES = {"bfloat16": None, "float8_e4m3fn": 1.0, "int8": 1 / 32}
_WARPS, _HMMA_MNK = 4, 16 * 8 * 16
_PER_16_KIB = Target("<=", 450)  # A thread's instructions for 16 KiB of FP8 or int8.
_MAIN_LOOPS = (
    ("h100", "float8_e4m3fn"),
    ("h100", "int8"),
    ("l4", "bfloat16"),
    ("l4", "float8_e4m3fn"),
    ("a100", "bfloat16"),
    ("a100", "int8"),
    ("rtx5090", "bfloat16"),
    ("rtx5090", "float8_e4m3fn"),
)


class Mix(NamedTuple):
    """Sequences of these `lengths`, each with one new token unless `counts` says otherwise."""

    name: str
    lengths: tuple[int, ...]
    counts: tuple[int, ...] | None = None
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    latent: int | None = None
    stored: str = "bfloat16"

    def __str__(self) -> str:
        heads = f"{self.heads} / {self.kv_heads} heads of {self.head_size}"
        return f"pages, {self.name}, {heads}, {self.stored}"

    @property
    def token_bytes(self) -> int:
        features = self.kv_heads * self.head_size * (1 if self.latent else 2)
        return features * jnp.dtype(self.stored).itemsize

    def addresses(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The page table, whose pages are shuffled, the lengths and `query_starts`."""
        lengths = np.array(self.lengths, np.int32)
        used = np.arange(0, lengths.max(), _PAGE_SIZE) < lengths[:, None]
        table = np.full(used.shape, -1, np.int32)
        table[used] = np.random.default_rng(0).permutation(used.sum())
        return table, lengths, np.cumsum([0, *self.counts], dtype=np.int32) if self.counts else None

    def tokens(self, heads: int) -> tuple[int, ...]:
        rows = (sum(self.counts),) if self.counts else (len(self.lengths), 1)
        return *rows, heads, self.head_size

    def pool(self) -> tuple[int, ...]:
        return int(self.addresses()[0].max()) + 1, _PAGE_SIZE, self.kv_heads, self.head_size

    def scales(self) -> dict[str, Any]:
        scale = _SCALES[self.stored]
        return dict(key_scale=scale, value_scale=None if self.latent else scale)

    def attend(self, implementation: Any, query: Any, pools: Any, addresses: Any) -> jax.Array:
        *table_and_lengths, starts = addresses
        options: Any = dict(self.scales(), query_starts=starts, value_head_dim=self.latent)
        return maskattn.paged_attention(
            query, *pools, *table_and_lengths, implementation=implementation, **options
        )


EVEN = Mix("8 sequences of 32,768", (32768,) * 8)
MIXED = Mix("2,048 + 127 tokens", (2048,) + (4096,) * 127, (2048,) + (1,) * 127)
LATENT = Mix("latent, 128 sequences of 4,096", (4096,) * 128, None, 128, 1, 576, 512)
TIMED = (
    Mix("ragged, 131,072 beside 63 of 2,048", (2048,) * 63 + (131072,), (1,) * 64),
    EVEN._replace(stored="float8_e4m3fn"),
    EVEN._replace(stored="int8"),
)
SMALL = Mix("100 + 3 tokens", (700, 1500, 650, 2100), (100, 1, 1, 1), 8, 2, 64)


def _layers(mix: Mix, pools: list[Any], tokens: list[Any], addresses: Any) -> list[Any]:
    table, before, starts = addresses
    results: list[Any] = []
    for (keys, values), step in zip(pools, tokens, strict=True):
        if results:  # As in a model, a layer's tokens wait for the layer before.
            step, results[-1] = jax.lax.optimization_barrier((step, results[-1]))
        query, key, value = step
        *own, lengths = maskattn.append_to_pages(
            keys, values, table, before, key, value, query_starts=starts, **mix.scales()
        )
        results.append((own, mix.attend("pallas", query, own, (table, lengths, starts))))
    return [results, lengths]


def compile_step(mix: Mix, layers: int = 1) -> offline.Report:
    """Each layer appends to donated pools of its own, and attends, on an H100."""
    pair = lambda x: (x, None if mix.latent else x)
    query, key = (
        jax.ShapeDtypeStruct(mix.tokens(n), jnp.bfloat16) for n in (mix.heads, mix.kv_heads)
    )
    pools = [pair(jax.ShapeDtypeStruct(mix.pool(), mix.stored))] * layers
    arguments = pools, [(query, *pair(key))] * layers, mix.addresses()
    step = functools.partial(_layers, mix)
    return offline.compile_in_worker("h100", step, *arguments, donate_argnums=0)


def compiled() -> Iterator[list[Figure]]:
    """Work on the table and the lengths is done once, however many layers share them."""
    launches = len(decode.compile_step("h100").launches)
    case, six = f"h100, {decode.LONG[1]}", Target("<=", 6)
    yield [Figure("compiled", case, "launches, with the append", launches, "", six)]
    seven = Target("<=", 7)  # One more, to check that no slot of a pool has two owners.
    for mix, most_launches, most_mib in (
        (EVEN, seven, None),
        (MIXED, Target("<=", 9), 96),
        (LATENT, None, 160),
    ):
        report, figure = compile_step(mix), functools.partial(Figure, "compiled", f"h100, {mix}")
        further = len(compile_step(mix, layers=2).launches) - len(report.launches)
        spilled = sum(kernel.spill_bytes for kernel in report.kernels)
        mib = report.memory.temp_bytes / 2**20
        yield [
            figure("launches, with the append", len(report.launches), "", most_launches),
            figure("launches of each further layer", further, ""),
            figure("scratch", mib, "MiB", None if most_mib is None else Target("<=", most_mib)),
            figure("spills", spilled, "B", Target("<=", 0)),
        ]


def main_loop(target: str, mix: Mix) -> list[Figure]:
    """One token per sequence. All instructions of the full-tile loop count, in every branch."""
    attend = functools.partial(mix.attend, maskattn.Pallas(offline.TARGETS[target].arch))
    pool = jax.ShapeDtypeStruct(mix.pool(), mix.stored)
    query = jax.ShapeDtypeStruct(mix.tokens(mix.heads), jnp.bfloat16)
    arguments = query, (pool, pool), mix.addresses()
    with cases.traced_afresh(), kinds.recording() as launched:
        jax.eval_shape(attend, *arguments)
    entries = launched[0].tiles[1] * 2 * mix.head_size  # Of K and V, in one iteration.
    kernel = offline.compile_in_worker(target, attend, *arguments).kernel("decode")
    loop, is_quantised = machine_code.full_tile_loop(kernel), mix.stored != "bfloat16"
    rows = loop.opcodes["HMMA"] * _WARPS * _HMMA_MNK / entries
    instructions = loop.instructions * 16 * 1024 / (entries * pool.dtype.itemsize)
    figure = functools.partial(Figure, "compiled", f"{target}, {mix}")
    return [
        figure("rows of the mma tile", rows, "", Target("==", 16)),
        figure(
            "instructions per 16 KiB of K and V",
            instructions,
            "",
            _PER_16_KIB if is_quantised else None,
        ),
        figure("spills", kernel.spill_bytes, "B", Target("<=", 0)),
    ]


def chunks(mix: Mix = MIXED) -> list[Figure]:
    """On the ping-pong loop, a chunk takes as many instructions per score as the forward kernel."""
    loop = machine_code.full_tile_loop(compile_step(mix).kernel("decode"))
    name = "instructions per score"
    return [Figure("compiled", f"h100, {mix}", name, loop.per_exp, "", Target("<=", 7.5))]


def main_loops() -> Iterator[list[Figure]]:
    yield chunks()
    for target, stored in _MAIN_LOOPS:
        yield main_loop(target, EVEN._replace(stored=stored))


class Step:
    """Filled pools, queries, and a call that has been checked against the reference."""

    def __init__(self, mix: Mix, implementation: Any) -> None:
        gain = 1 / (_SCALES[mix.stored] or 1)
        normal = cases.normal(2, mix.pool(), "bfloat16")
        keys, values = ((x * gain).clip(-127, 127).astype(mix.stored) for x in normal)
        self.pools = keys, None if mix.latent else values
        *_, query = cases.normal(3, mix.tokens(mix.heads), "bfloat16")
        attend = functools.partial(mix.attend, implementation)
        self.call = peers.bind(attend, query, self.pools, jax.device_put(mix.addresses()))

        pages, length = mix.addresses()[0][-1], mix.lengths[-1]  # The last token's.
        held = (x[pages].reshape(-1, *x.shape[2:])[:length] for x in (keys, values))
        key, value = (x.astype(jnp.float32) / gain for x in held)
        last = lambda x: x.reshape(-1, *x.shape[-2:])[-1:]
        value = key[..., : mix.latent] if mix.latent else value
        wanted = maskattn.dot_product_attention(
            last(query).astype(jnp.float32),
            key,
            value,
            implementation="reference",
            precision="highest",
        )
        cases.require_close("output", last(self.call()), wanted, jnp.bfloat16)


def bandwidth(
    clock: Clock, mix: Mix, implementation: Any, *, is_hopper: bool
) -> Iterator[list[Figure]]:
    step = Step(mix, implementation)
    as_bytes = jax.tree.map(lambda x: x.view(jnp.uint8), step.pools)
    # Inverting moves as many bytes as copying, and cannot be optimised away.
    copy = peers.bind(lambda pools: jax.tree.map(jnp.invert, pools), as_bytes)
    moved = {OURS: sum(mix.lengths) * mix.token_bytes}
    moved["copy"] = 2 * sum(x.nbytes for x in jax.tree.leaves(as_bytes))
    times = clock.measure(str(mix), {OURS: step.call, "copy": copy})
    rates = {name: moved[name] / time.seconds / 1e9 for name, time in times.items()}
    figure, share = functools.partial(Figure, clock.basis, str(mix)), rates[OURS] / rates["copy"]
    target = decode.COPY_SHARE if is_hopper else None
    yield [
        *clock.notes(str(mix)),
        *(figure(f"{name} bandwidth", rate, "GB/s") for name, rate in rates.items()),
        figure("share of a copy's bandwidth", 100 * share, "%", target),
    ]


def reads(mix: Mix = SMALL) -> Iterator[list[Figure]]:
    """A query tile needs the keys up to its last token, once for all heads that share them."""
    with interpreter.count_reads() as launches:
        Step(mix, maskattn.Pallas("sm90", interpret=True))
    size, needed = max(_TILE_ROWS * mix.kv_heads // mix.heads, 1), 0
    for length, count in zip(mix.lengths, mix.counts or (1,) * len(mix.lengths), strict=True):
        needed += sum(min(length - count + n + size, length) for n in range(0, count, size))
    read = sum(skipping.bytes_read(launches, x) for x in ("key", "value")[: 1 if mix.latent else 2])
    name, ratio = "K and V bytes read over needed", read / (needed * mix.token_bytes)
    yield [Figure("interpreted", f"sm90, {mix}", name, ratio, "x", Target("<=", 1.1))]
