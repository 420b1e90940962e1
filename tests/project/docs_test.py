"""The manual is true: its code runs, and its links, paths, pictures and names are current."""

import contextlib
import inspect
import io
import pathlib
import re
import types
from xml.etree import ElementTree

import jax
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn._selfcheck.cases import CHECKS
from scripts import draw_diagrams, draw_masks, write_api_page

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_PAGES = sorted([*_ROOT.glob("*.md"), *_ROOT.glob("docs/*.md")])
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

_each_page = parameterized.named_parameters((page.stem, page) for page in _PAGES)


def _prose(page):
    return _FENCE.sub("", page.read_text())


def _anchors(page):
    headings = re.findall(r"^#+ (.*)$", _prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def _labels(svg):
    """An SVG's text, which unlike its paths is the same in every version of matplotlib."""
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def _public_names(module):
    for name in module.__all__:
        if isinstance(value := getattr(module, name), types.ModuleType):
            yield from _public_names(value)
        else:
            yield f"{module.__name__}.{name}"


class PagesTest(parameterized.TestCase):
    @parameterized.named_parameters((p.stem, p) for p in _PAGES if "```python" in p.read_text())
    @pytest.mark.long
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
        digest = draw_masks.digest(draw_masks.PICTURES[name]())
        self.assertIn(digest, (draw_masks.DOCS / name).read_text(), "Run scripts/draw_masks.py.")

    @parameterized.parameters(*draw_diagrams.DIAGRAMS)
    @pytest.mark.long
    def test_diagrams_are_current(self, name):
        draw_diagrams.save(draw_diagrams.DIAGRAMS[name](), drawn := io.StringIO())
        stored = _labels((draw_diagrams.DOCS / name).read_text())
        self.assertNotEmpty(stored)
        self.assertEqual(stored, _labels(drawn.getvalue()), "Run scripts/draw_diagrams.py.")

    def test_the_table_of_self_checks_is_complete(self):
        table = _prose(_ROOT / "docs/checks.md").partition("| Check |")[2].partition("\n\n")[0]
        cells = [row.split("|")[1].strip() for row in table.splitlines()[2:]]
        self.assertEqual(", ".join(cells).split(", "), [*CHECKS, "recorded"])

    def test_the_manual_has_at_most_16000_words(self):
        pages = [_ROOT / "README.md", *_ROOT.glob("docs/*.md")]
        self.assertLessEqual(sum(len(page.read_text().split()) for page in pages), 16_000)

    def test_pages_that_the_code_names_exist(self):
        folders = "maskattn", "benchmarks", "examples", "scripts", "tests"
        for source in (path for folder in folders for path in (_ROOT / folder).rglob("*.py")):
            for page, anchor in re.findall(r"\b(docs/\w+\.md)(?:#([\w-]+))?", source.read_text()):
                self.assertTrue((_ROOT / page).exists(), f"{source} names {page}")
                if anchor:
                    self.assertIn(anchor, _anchors(_ROOT / page), source)


class ApiPageTest(absltest.TestCase):
    def test_it_names_exactly_the_public_names(self):
        named = re.findall(r"^- \*\*`(maskattn\.[\w.]+)`", write_api_page.PAGE.read_text(), re.M)
        self.assertCountEqual(named, list(_public_names(maskattn)))

    def test_it_has_the_current_signatures_and_docstrings(self):
        stored, remedy = write_api_page.PAGE.read_text(), "Run scripts/write_api_page.py."
        self.assertEqual(stored, write_api_page.page(), remedy)

    def test_it_describes_every_argument_of_the_function_and_of_pallas(self):
        for name in "dot_product_attention", "Pallas":
            entry = write_api_page.PAGE.read_text().partition(f"**`maskattn.{name}`**")[2]
            described = re.findall(r"^  - `(\w+)`:", entry.partition("\n- ")[0], re.M)
            self.assertEqual(described, [*inspect.signature(getattr(maskattn, name)).parameters])


if __name__ == "__main__":
    absltest.main()
