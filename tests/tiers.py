"""The list of quick cases, and the markers that depend on which implementation a test runs.

Most tests simply carry `long`, `slow` or neither. A suite that each implementation inherits is
marked `conformance`, and its subclasses with what they run: `xla`, `wgmma` and so on. Its tests
are quick on "xla" and long on the others, unless `QUICK` or a marker says otherwise.
"""

import re

import jax
from absl.testing import parameterized

# The cases that `make test` picks from tests that are otherwise long: the ends of their ids.
QUICK = (
    # On every implementation.
    "::test_case_causal_130",
    "::test_case_decode_drafts",
    "::test_case_padding",
    "::test_left_padding_as_a_bias",
    # A sample of each costly table.
    "DecodeTest::test_padded_prompts_then_steps_equal_one_causal_pass0",
    "DifferentialTest::test_linen0",
    "DifferentialTest::test_nnx0",
    "EquivalenceTest::test_random_steps0",
    "HistoryTest::test_matches_the_unpadded_sequences_linear",
    "HistoryTest::test_matches_the_unpadded_sequences_rolling",
    "PagesTest::test_code_runs_README",
    "PagesTest::test_code_runs_design",
    "RingAttentionTest::test_equals_the_whole_sequence0",
    "StoredTest::test_it_opens_whole_and_goes_on_decoding0",
    "serving_test.py::ValueTest::test_equals_a_padded_batch0",
    "ValueTest::test_equals_dense_attention0",
    "ValueTest::test_kernels_equal_dense_attention0",
)

FAMILIES = "wgmma", "tcgen05", "mma"

# Outside the conformance suites, these words in a test's id or parameters give it the marker.
_WORDS = dict(
    reference="reference",
    xla="xla",
    wgmma="wgmma|sm90|h100",
    tcgen05="tcgen05|sm10[03]|b[23]00",
    mma=r"mma|sm8\d|sm12\d|a100|l4|rtx\d+|gb10",
)


def each(table, *default, **markers):
    """Makes a test for each case of `table`, with the `markers` under its name, or `default`."""
    if unknown := markers.keys() - table.keys():
        raise ValueError(f"Markers were given for {unknown}, which are not in the table.")

    def decorate(test):
        tests = list(parameterized.named_parameters(*table.items())(test))
        for name, case_test in zip(table, tests, strict=True):
            case_test.pytestmark = [marker.mark for marker in markers.get(name, default)]
        return tests

    return decorate


def add_markers(item):
    is_conformance = item.get_closest_marker("conformance")
    for name in _conformance_tiers(item) if is_conformance else _implementations_named(item):
        item.add_marker(name)
    if item.nodeid.endswith(QUICK) and not item.get_closest_marker("reproducible"):
        item.own_markers = [marker for marker in item.own_markers if marker.name != "long"]


def _implementations_named(item):
    has_parameters = item.cls and issubclass(item.cls, parameterized.TestCase)
    text = item.nodeid + (item.cls(item.name).id() if has_parameters else "")
    text = re.sub("[^a-z0-9]", " ", text.lower())
    return [name for name, words in _WORDS.items() if re.search(rf"\b({words})\b", text)]


def _conformance_tiers(item):
    own = {marker.name for marker in item.iter_markers()}
    # A `reproducible` class does not follow the markers that name its family.
    names = {"reproducible"} if "reproducible" in own else own
    applies = lambda marker: any(names.intersection(x.args) for x in item.iter_markers(marker))

    is_slow = applies("slow_on") or ("reproducible" in own and "reproducible_too" not in own)
    if "gpu" in own and jax.default_backend() != "cpu":  # `make test-gpu` has only minutes.
        is_first_choice = "reproducible" not in own and not ("tma" in own and _has_own_family())
        is_slow |= applies("slow_on_gpu") or not (is_first_choice or applies("spot_check_on"))
    if is_slow:
        return ["slow"]
    return ["long"] * ("xla" not in own) + ["lower_bound"] * applies("lower_bound_on")


def _has_own_family():
    """Whether this machine's GPU runs `wgmma` or `tcgen05` kernels by default."""
    return jax.devices()[0].compute_capability in ("9.0", "10.0", "10.3")
