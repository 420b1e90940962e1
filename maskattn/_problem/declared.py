"""What each mask and score declares: its arrays' axes, and which positions it reads.

Caches and padded layers need no more than that, so a new mask or score is one class. Each array
field names its axes with `records.array`:

  ""     one value per sequence, `[...]`
  "t"    one per query, `[..., T]`
  "s"    one per key, `[..., S]`
  "nts"  broadcasts to `[..., N, T, S]`
  "-"    any other layout, with no token axis. The class checks and reshapes it.

A pickled layer names the classes, modules and fields of its masks and scores. Do not rename them.
"""

import dataclasses
from typing import Any, Self

import jax

from maskattn._base.checks import AnyArray
from maskattn._problem.call_info import CallInfo, Reads

_RESHAPERS = {"": "per_batch", "t": "per_query", "s": "per_key", "nts": "per_pair", "-": ""}


class Declared:
    """The base of `Mask` and `Score`. A subclass is a record, and sets `_reads`."""

    @property
    def _reads(self) -> Reads:
        raise TypeError(
            f"{type(self).__name__} must declare which positions it reads, so that padding and "
            "caches can supply them. Set _reads to Reads.NOTHING, ORDER, DISTANCE, QUERY or KEY."
        )

    @property
    def _name(self) -> str:
        """For error messages."""
        return getattr(self, "name", type(self).__name__)

    def _label(self, field: str, index: int) -> str:
        """The name of a field's `index`-th array in error messages."""
        return f"{self._name}'s {field}"

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        """Checks an array's values with `info.require`, and casts it to its working dtype."""
        return x

    def _bound(self, info: CallInfo) -> tuple[Self, CallInfo]:
        """A copy whose arrays are checked side inputs, and `info` with the positions it reads."""
        if self._reads & (Reads.ORDER | Reads.DISTANCE | Reads.QUERY):
            info.require_alignment(self._name)

        def bind(field: dataclasses.Field, index: int, x: AnyArray) -> AnyArray:
            label = self._label(field.name, index)
            if (axes := field.metadata.get("axes")) not in _RESHAPERS:
                raise TypeError(
                    f"{label} must declare its axes, so that caches can address it. Give the "
                    f"field records.array(axes), with one of {(*_RESHAPERS,)}."
                )
            x = self._checked(info, label, field.name, x)
            return x if axes == "-" else info.pick(getattr(info, _RESHAPERS[axes])(label, x))

        bound: dict[str, Any] = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if not field.metadata.get("static"):
                arrays, tree = jax.tree.flatten(getattr(self, field.name))
                arrays = [bind(field, index, x) for index, x in enumerate(arrays)]
                bound[field.name] = jax.tree.unflatten(tree, arrays)
        return dataclasses.replace(self, **bound), info.with_positions(self._reads, self._name)  # type: ignore[type-var]
