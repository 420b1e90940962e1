"""A function that lists its keywords passes each of them on, in the `Options` field of its name."""

import dataclasses
import inspect
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import maskattn
from maskattn._api import attention
from maskattn._api.options import Options

_X = np.ones((1, 16, 1, 8), np.float32)
_FIELDS = {field.name for field in dataclasses.fields(Options)}


class OptionsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("dense", maskattn.dot_product_attention, (_X, _X, _X), ()),
        # These two check or extend the excluded keywords before they pass them on.
        ("flax", maskattn.flax_attention_fn, (_X, _X, _X), ("mask",)),
        (
            "paged",
            maskattn.paged_attention,
            (_X, _X, _X, [[0]], [16]),
            ("mask", "local_window_size"),
        ),
    )
    def test_every_keyword_reaches_attend(self, function, arguments, excluded):
        names = (_FIELDS & inspect.signature(function).parameters.keys()) - set(excluded)
        given = {name: object() for name in names}
        with mock.patch.object(attention, "attend", return_value=_X) as attend:
            function(*arguments, **given)
        options = attend.call_args.args[2]
        self.assertContainsSubset({"bias", "scale", "softcap"}, names)
        self.assertEqual({name: getattr(options, name) for name in names}, given)


if __name__ == "__main__":
    absltest.main()
