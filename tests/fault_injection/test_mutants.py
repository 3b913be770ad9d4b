"""The guard-removal tests are slow, so a renamed patch target is detected here."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.fault_injection.mutants import GUARD_REMOVALS, replace_attribute


@pytest.mark.parametrize("remove_guard", GUARD_REMOVALS)
def test_guard_removal_finds_its_patch_targets(remove_guard):
    try:
        remove_guard()
    except AttributeError as error:
        pytest.fail(f"Update tests/fault_injection/mutants.py: {error}")
    finally:
        patch.stopall()


def test_replace_attribute_raises_when_target_is_missing():
    with pytest.raises(AttributeError, match="renamed"):
        replace_attribute(SimpleNamespace(), "renamed", None)
