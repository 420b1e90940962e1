"""Writes docs/api.md from the public signatures and docstrings. Run it after changing either."""

import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import maskattn
from maskattn._api.explain import Explanation

PAGE = pathlib.Path(__file__).resolve().parents[1] / "docs/api.md"

_INTRODUCTION = """\
# API

Every public name, from its docstring, by `python scripts/write_api_page.py`. `help(name)` has the
rest. `T` and `S` count queries and keys, `N` and `K` their heads, and `Dk` and `Dv` their features.
`...` is any number of batch axes. Flax is imported only when a layer or `KVCache` is first named.
"""
_SECTIONS = {
    "Attention": [
        *("dot_product_attention", "Stats", "attention_weights", "merge_attention"),
        "RESIDUAL_NAME",
    ],
    "Masks": [f"masks.{name}" for name in maskattn.masks.__all__],
    "Scores": [f"scores.{name}" for name in maskattn.scores.__all__],
    "Layers": [
        "MultiHeadAttention",
        *("linen.MultiHeadDotProductAttention", "linen.MultiHeadAttention", "linen.SelfAttention"),
        *("flax_attention_fn", "rotary"),
    ],
    "Caches and pages": ["KVCache", "append_to_pages", "paged_attention"],
    "Several devices": ["ring_attention", "zigzag", "unzigzag"],
    "Choosing kernels": ["Pallas", "explain", "autotune"],
}
_METHODS = {
    "masks.Mask": ["to_array"],
    "MultiHeadAttention": ["__call__", "init_cache", "project_kv"],
    "linen.MultiHeadDotProductAttention": ["__call__", "project_kv"],
    "KVCache": ["create", "append", "attend", "truncate"],
}
_WITH_ARGUMENTS = {
    *("dot_product_attention", "Stats", "Pallas"),
    *("MultiHeadAttention", "MultiHeadAttention.__call__"),
}
# Callers do not construct the first three, and the others inherit their signature.
_WITHOUT_SIGNATURE = {
    *("masks.Mask", "scores.Score", "KVCache"),
    *("linen.MultiHeadAttention", "linen.SelfAttention"),
}
_CONSTANTS = {
    "RESIDUAL_NAME": "The `checkpoint_name` of the output and the log-sum-exp, for a remat policy."
}
_OMITTED_PARAMETERS = {"self", "parent", "name"}  # Every Linen module has the last two.
_GLUE = "\N{NO-BREAK SPACE}"


def _signature(value: Any) -> str:
    """Without annotations, and with `...` for a default that is no literal."""
    if inspect.isclass(value):
        value = vars(value).get("__init__", value)  # NNX's metaclass hides the class's signature.
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name in _OMITTED_PARAMETERS:
            continue
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | tuple):
            default = default if default is None else ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _summary(value: Any) -> str:
    return " ".join(inspect.getdoc(value).split("\n\n")[0].split())


def _arguments(value: Any) -> Iterator[str]:
    """The entries of the docstring's first `Args:` or `Attributes:` section."""
    section = re.search(r"^(?:Args|Attributes):\n((?: .*\n?)+)", inspect.getdoc(value), re.M)[1]
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(section).strip()):
        name, _, meaning = entry.partition(": ")
        yield f"`{name}`: {' '.join(meaning.split())}"


def _item(text: str, depth: int = 0) -> str:
    """A list item. No line ends inside a short code span, or starts with what looks like markup."""
    indent = "  " * depth
    text = re.sub(r"`.*?`", lambda s: s[0].replace(" ", _GLUE) if len(s[0]) < 60 else s[0], text)
    text = re.sub(r" (?=[-+*>#]|\d+[.)] )", _GLUE, text)
    wrapped = textwrap.fill(
        text,
        100,
        initial_indent=f"{indent}- ",
        subsequent_indent=f"{indent}  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace(_GLUE, " ")


def _entry(name: str) -> Iterator[str]:
    if name in _CONSTANTS:
        yield _item(f"**`maskattn.{name}`**: {_CONSTANTS[name]}")
        return
    value = maskattn
    for attribute in name.split("."):
        value = getattr(value, attribute)
    signature = "" if name in _WITHOUT_SIGNATURE else f" `{_signature(value)}`"
    yield _item(f"**`maskattn.{name}`**{signature}: {_summary(value)}")
    if name in _WITH_ARGUMENTS:
        yield from (_item(argument, 1) for argument in _arguments(value))
    for method_name in _METHODS.get(name, ()):
        method = getattr(value, method_name)
        yield _item(f"**`{method_name}`** `{_signature(method)}`: {_summary(method)}", 1)
        if f"{name}.{method_name}" in _WITH_ARGUMENTS:
            yield from (_item(argument, 2) for argument in _arguments(method))
    if value is maskattn.explain:
        members = sorted({*dir(Explanation), *Explanation.__annotations__})
        listed = ", ".join(f"`{member}`" for member in members if not member.startswith("_"))
        yield _item(f"The result prints as a report, and has {listed}.", 1)


def page() -> str:
    lines = [_INTRODUCTION]
    for title, names in _SECTIONS.items():
        lines += [f"## {title}\n", *(line for name in names for line in _entry(name)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
