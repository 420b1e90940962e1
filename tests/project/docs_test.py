"""The manual is true: its code runs, and its links, paths, pictures and names are current."""

import contextlib
import dataclasses
import inspect
import io
import pathlib
import re
import types

import jax
from absl.testing import absltest, parameterized

import maskattn
from maskattn._selfcheck.cases import CHECKS
from scripts import draw_masks

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_PAGES = sorted([*_ROOT.glob("*.md"), *_ROOT.glob("docs/*.md")])
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

_each_page = parameterized.named_parameters((page.stem, page) for page in _PAGES)


def _prose(page):
    return _FENCE.sub("", page.read_text())


def _anchors(page):
    headings = re.findall(r"^#+ (.*)$", _prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def _first_column(heading, page="docs/api.md"):
    """The first cells of the first table after that line of the page, without backticks."""
    after = _prose(_ROOT / page).partition(heading)[2]
    rows = re.search(r"^\|---.*\n((?:\|.*\n)+)", after, re.MULTILINE)[1].splitlines()
    return [name for row in rows for name in row.split("|")[1].strip().replace("`", "").split(", ")]


def _public_names(module):
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from _public_names(value)
        else:
            yield f"{module.__name__}.{name}"


class PagesTest(parameterized.TestCase):
    @parameterized.named_parameters((p.stem, p) for p in _PAGES if "```python" in p.read_text())
    def test_code_runs(self, page):
        """Blocks share a namespace. A `text` block right after one is what it prints."""
        if jax.default_backend() != "cpu":
            self.skipTest("The examples' tolerances are those of a CPU.")
        text, namespace = page.read_text(), {"__name__": "__main__"}
        blocks = [block for block in _FENCE.finditer(text) if block[1] == "python"]
        self.assertLen(blocks, text.count("```python"), "A block is indented or not closed.")
        for block in blocks:
            source = "\n" * text.count("\n", 0, block.start(2)) + block[2]  # For line numbers.
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(source, str(page), "exec"), namespace)
            following = _FENCE.match(text, block.end() + 2)
            if following and following[1] == "text":
                self.assertEqual(printed.getvalue(), following[2])

    @_each_page
    def test_links_resolve(self, page):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", _prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            self.assertTrue(target.exists(), link)
            if anchor:
                self.assertIn(anchor, _anchors(target), link)

    @_each_page
    def test_files_and_make_targets_exist(self, page):
        text = page.read_text()
        for path in re.findall(
            r"\b(?:maskattn|tests|benchmarks|examples|scripts)/[\w/]+\.\w+", text
        ):
            self.assertTrue(path.startswith("benchmarks/results/") or (_ROOT / path).exists(), path)
        targets = re.findall(r"^([a-z-]+):", (_ROOT / "Makefile").read_text(), re.MULTILINE)
        self.assertContainsSubset(re.findall(r"(?:`|^)make ([a-z-]+)", text, re.MULTILINE), targets)

    def test_the_readme_lists_every_page(self):
        listed = re.findall(r"^\| \[.*\]\((docs/\w+\.md)\)", _prose(_ROOT / "README.md"), re.M)
        self.assertCountEqual(listed, [f"docs/{page.name}" for page in _ROOT.glob("docs/*.md")])

    @parameterized.parameters(*draw_masks.PICTURES)
    def test_pictures_are_current(self, name):
        drawn = draw_masks.svg(draw_masks.PICTURES[name]())
        self.assertEqual((draw_masks.DOCS / name).read_text(), drawn, "Run scripts/draw_masks.py.")


class ApiPageTest(absltest.TestCase):
    def test_it_names_exactly_the_public_names(self):
        named = re.findall(r"^\| `(maskattn\.[\w.]+)` \|", _prose(_ROOT / "docs/api.md"), re.M)
        self.assertCountEqual(named, list(_public_names(maskattn)))

    def test_arguments(self):
        arguments = inspect.signature(maskattn.dot_product_attention).parameters
        self.assertEqual(_first_column("### `dot_product_attention`"), list(arguments))

    def test_fields_of_pallas(self):
        fields = [field.name for field in dataclasses.fields(maskattn.Pallas)]
        self.assertEqual(_first_column("| Field of `Pallas`"), fields)

    def test_checks(self):
        self.assertEqual(
            _first_column("## The self-check", "docs/checks.md"), [*CHECKS, "recorded"]
        )


if __name__ == "__main__":
    absltest.main()
