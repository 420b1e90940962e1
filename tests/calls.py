"""The way in for tests that look at a checked call, and not at its results."""

from maskattn._api import call
from maskattn._api.options import Options, StoredKV


def check(query, key, value, *, scales=None, **options):
    return call.check(query, StoredKV(key, value, None, scales, scales), Options(**options))
