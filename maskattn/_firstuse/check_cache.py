"""The record on disk of which kernels have passed on a card: one small JSON file for each kind.

A file is replaced atomically, so reading takes no lock. Whatever cannot be read counts as never
checked, and whatever cannot be written is checked again by the next process.
"""

from __future__ import annotations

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

_VERDICTS = "ok", "WRONG", "ERROR", "CRASH", "TIMEOUT", NOT_RUN
_LOCK_S = 900.0  # Longer than a few checks can take. After it, a process checks without the lock.


class CheckOutcome(NamedTuple):
    verdict: str  # One of `_VERDICTS`, or "skipped".
    detail: str
    log: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("ok", "skipped")


class CheckCache:
    """The outcomes for one model of card, driver, JAX version and version of this package."""

    def __init__(self, card: GpuIdentity) -> None:
        root = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("maskattn")
        key = card.name, card.arch, card.driver, _software()
        self.folder = pathlib.Path(root, "checks", _digest(key))

    def read(self, kind: KernelKind) -> CheckOutcome | None:
        match _load(self._path(kind)):
            case {"kind": stored, "verdict": verdict, "detail": str(detail)}:
                is_sound = stored == kind and verdict in _VERDICTS
                return CheckOutcome(verdict, detail) if is_sound else None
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
        """Those of the first-use checks that programs have asked for."""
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
        """Keeps other processes from checking meanwhile, where the folder can hold a lock."""
        import filelock  # It imports asyncio, which a process with nothing to check is spared.

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # Also a timeout.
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

    def frozen(x: Any) -> Any:
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    with contextlib.suppress(OSError, ValueError, RecursionError):
        pairs_to_dict = lambda pairs: {name: frozen(x) for name, x in pairs}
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
