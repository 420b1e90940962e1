"""What every mask and score declares: its arrays' axes, and which token positions it reads.

That is all that a cache, a pool of pages or a padded layer knows of it, so a new mask or score is
one class. Each array field names its axes with `records.array`:

  ""     one value a sequence, `[...]`
  "t"    one a query, `[..., T]`
  "s"    one a key, `[..., S]`
  "nts"  broadcasts to `[..., N, T, S]`
  "-"    a layout of its own, with no entry a token. The class checks and reshapes it.
"""

import dataclasses
import functools
from typing import Any, Self

import jax

from maskattn._base.checks import AnyArray
from maskattn._problem.call_info import CallInfo, Reads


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
        """What error messages call array `index` of a field."""
        return f"{self._name}'s {field}"

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        """Checks an array's values with `info.require`, and gives it the dtype that it runs in."""
        return x

    def _bound(self, info: CallInfo) -> tuple[Self, CallInfo]:
        """This record with operands in place of its arrays, and the frame with its positions."""
        if self._reads & (Reads.ORDER | Reads.DISTANCE | Reads.QUERY):
            info.require_alignment(self._name)

        def operand(field: dataclasses.Field, index: int, x: AnyArray) -> AnyArray:
            label = self._label(field.name, index)
            if (axes := field.metadata.get("axes")) not in (*_LAYOUTS, "-"):
                raise TypeError(
                    f"{label} must declare its axes, so that caches can address it. Give the "
                    f"field records.array(axes), with one of {(*_LAYOUTS, '-')}."
                )
            x = self._checked(info, label, field.name, x)
            return x if axes == "-" else info.pick(getattr(info, _LAYOUTS[axes])(label, x))

        operands: dict[str, Any] = {}
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if not field.metadata.get("static"):
                arrays, tree = jax.tree.flatten(getattr(self, field.name))
                convert = functools.partial(operand, field)
                converted = map(convert, range(len(arrays)), arrays)
                operands[field.name] = jax.tree.unflatten(tree, converted)
        bound = dataclasses.replace(self, **operands)  # type: ignore[type-var]
        return bound, info.reading(self._reads, self._name)


_LAYOUTS = {"": "per_batch", "t": "per_query", "s": "per_key", "nts": "per_pair"}
