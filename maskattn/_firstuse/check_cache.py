"""The check cache: outcomes of first-use checks on disk, one JSON file for each `KernelKind`.

A file is replaced atomically, so reading takes no lock. Whatever cannot be read counts as never
checked, and whatever cannot be written is checked again by the next process.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import json
import os
import pathlib
import uuid
from collections.abc import Callable, Iterator
from importlib.resources.abc import Traversable
from typing import Any, NamedTuple

import platformdirs

from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature, ScoreArray
from maskattn.pallas.kinds import KernelKind

FOLDER_VARIABLE = "MASKATTN_CACHE_DIR"
NOT_RUN = "NOT RUN"  # The check could not start, which says nothing of the kernel.

_CONCLUSIVE = "ok", "WRONG", "ERROR", "CRASH", "TIMEOUT"
_LOCK_S = 900.0  # Longer than a few checks can take. After it, a process checks without the lock.


class CheckOutcome(NamedTuple):
    verdict: str  # One of `_CONCLUSIVE`, `NOT_RUN` or "skipped".
    detail: str
    log: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("ok", "skipped")


class CheckCache:
    """The outcomes for one GPU model, driver, JAX version and version of this package."""

    def __init__(self, gpu: GpuIdentity) -> None:
        root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("maskattn")
        key = gpu.name, gpu.arch, gpu.driver, _software()
        self.folder = pathlib.Path(root, "checks", _digest(key))

    def read(self, kind: KernelKind) -> CheckOutcome | None:
        """None unless a check was conclusive, so that the next process retries a `NOT_RUN`."""
        match _load(self._path(kind)):
            case {"kind": stored, "verdict": verdict, "detail": str(detail)}:
                is_valid = stored == kind and verdict in _CONCLUSIVE
                return CheckOutcome(verdict, detail) if is_valid else None
        return None

    def write(
        self, kind: KernelKind, outcome: CheckOutcome, signature: PassSignature | None
    ) -> None:
        """`signature` lets the self-check repeat a first-use check. None keeps any earlier one."""
        if signature is None and isinstance(earlier := _load(self._path(kind)), dict):
            signature = earlier.get("signature")
        entry = dict(kind=kind, **outcome._asdict(), signature=signature)
        draft = self.folder / f"{uuid.uuid4().hex}.draft"
        with contextlib.suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(entry))
            draft.replace(self._path(kind))

    def signatures(self) -> list[PassSignature]:
        """The signature of each first-use check that a program has asked for."""
        found = []
        for path in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(KeyError, TypeError):
                signature = PassSignature(*_load(path)["signature"])
                arrays = tuple(ScoreArray(*x) for x in signature.score_arrays)
                kinds = tuple(KernelKind(*x) for x in signature.kinds)
                if path in map(self._path, kinds):
                    found.append(signature._replace(score_arrays=arrays, kinds=kinds))
        return list(dict.fromkeys(found))

    @contextlib.contextmanager
    def locked(self, on_wait: Callable[[], object]) -> Iterator[None]:
        """Keeps other processes from checking meanwhile, if the folder supports file locks."""
        import filelock  # Imported late, since it loads asyncio.

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # Includes filelock.Timeout.
                self.folder.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self.folder / "lock")
                try:
                    stack.enter_context(lock.acquire(blocking=False))
                except filelock.Timeout:
                    on_wait()
                    stack.enter_context(lock.acquire(timeout=_LOCK_S))
            yield

    def _path(self, kind: KernelKind) -> pathlib.Path:
        return self.folder / f"{kind.name}-{_digest(kind)}.json"


def _load(path: pathlib.Path) -> Any:
    """The file's JSON with tuples for lists, or None."""

    def as_tuples(x: Any) -> Any:
        return tuple(map(as_tuples, x)) if isinstance(x, list) else x

    with contextlib.suppress(OSError, ValueError, RecursionError):
        pairs_to_dict = lambda pairs: {name: as_tuples(x) for name, x in pairs}
        return json.loads(path.read_bytes(), object_pairs_hook=pairs_to_dict)
    return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


@functools.cache
def _software() -> tuple[str, ...]:
    """JAX's versions, and a digest of this package: a checkout changes without a new version."""
    digest = hashlib.sha256()

    def add(folder: Traversable) -> None:
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
            if entry.name.endswith(".py"):
                digest.update(entry.read_bytes())
            elif entry.name != "__pycache__" and entry.is_dir():
                add(entry)

    add(importlib.resources.files("maskattn"))
    return *map(importlib.metadata.version, ("jax", "jaxlib")), digest.hexdigest()
