"""Every call and command line that release 0.1 took is still taken, or is in the changelog."""

import json

from absl.testing import absltest, parameterized

from tests.compatibility import release

RELEASED = json.loads((release.FOLDER / "0.1/interface.json").read_text())
# The signatures that CHANGELOG.md gives an upgrade step for, and how each has changed.
_CHANGED = {
    f"maskattn.masks.{name}": ["query has moved", "key has moved"]
    for name in ("lengths", "padding")
}


def breaks(old, new):
    """Why a call of `old` may fail or change under `new`. Both list `[name, kind, default]`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind == "VAR_KEYWORD":  # `test_forwarded_keywords` tries what it stood for.
            continue
        if kind == "VAR_POSITIONAL":
            if new[place : place + 1] == [] or new[place][1] != kind:
                yield f"*{name} is gone or has moved"
        elif name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in (None, now[name][2]):
            yield f"{name} has another default"
    names = [name for name, _, _ in old]
    for name, kind, default in new:
        if name not in names and default is None and not kind.startswith("VAR"):
            yield f"{name} is new and required"


class InterfaceTest(parameterized.TestCase):
    def test_signatures(self):
        today = release.signatures()
        self.assertContainsSubset(RELEASED["signatures"], today)
        for name, old in RELEASED["signatures"].items():
            # A keyword may move into `**keywords`, where `test_forwarded_keywords` tries it.
            tried = RELEASED["forwarded"].get(name.removeprefix("maskattn."), [])
            tried = set(tried) - {parameter[0] for parameter in today[name]}
            old = [p for p in old if not (p[0] in tried and p[1] == "KEYWORD_ONLY")]
            self.assertEqual(list(breaks(old, today[name])), _CHANGED.get(name, []), name)

    def test_each_kind_of_break_is_noticed(self):
        x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "1"]
        self.assertEmpty(list(breaks([x, y], [x, y, ["z", "KEYWORD_ONLY", "None"]])))
        for new in [x], [y, x], [x, [*y[:2], "2"]], [x, y, ["z", "KEYWORD_ONLY", None]]:
            self.assertNotEmpty(list(breaks([x, y], new)), new)

    @parameterized.parameters(*RELEASED["forwarded"])
    def test_forwarded_keywords(self, function):
        call, defaults = release.forwarded_keywords()[function]
        self.assertNotEmpty(RELEASED["forwarded"][function])
        call(**{name: defaults[name] for name in RELEASED["forwarded"][function]})

    def test_the_self_check(self):
        old, new = RELEASED["self_check"], release.self_check()
        self.assertContainsSubset(old["checks"], new["checks"])
        self.assertContainsSubset(old["flags"], new["flags"])
        for flag, was in old["flags"].items():
            now = new["flags"][flag]
            self.assertEqual((now["count"], now["type"]), (was["count"], was["type"]), flag)
            self.assertContainsSubset(was["choices"], now["choices"], flag)


if __name__ == "__main__":
    absltest.main()
