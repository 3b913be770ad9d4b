from itertools import count

import pytest
from msgspec.structs import replace

from rayward.api.meta import KubeObject, ObjectMeta
from rayward.api.validation import ValidationContext
from rayward.controllers.validation_cache import ValidationCache

METADATA = ObjectMeta(namespace="default", name="demo", uid="uid", generation=1)


@pytest.fixture
def cache():
    """Return a cache whose result is the number of validations so far. It already holds one, for METADATA."""
    call_counter = count(1)
    cache = ValidationCache(lambda obj, context: next(call_counter))
    cache.get_result(KubeObject(metadata=METADATA), ValidationContext())
    return cache


def test_result_is_reused_when_only_resource_version_changes(cache):
    assert cache.get_result(KubeObject(metadata=replace(METADATA, resource_version="2")), ValidationContext()) == 1


@pytest.mark.parametrize(
    "change", [{"uid": "other"}, {"generation": 2}, {"labels": {"a": "b"}}, {"annotations": {"a": "b"}}]
)
def test_result_is_recomputed_when_metadata_changes(cache, change):
    assert cache.get_result(KubeObject(metadata=replace(METADATA, **change)), ValidationContext()) == 2


def test_result_is_recomputed_when_context_changes(cache):
    assert cache.get_result(KubeObject(metadata=METADATA), ValidationContext(sidecar_requested="a RayPolicy")) == 2


def test_result_is_recomputed_when_object_was_forgotten(cache):
    cache.forget_object(METADATA.key)
    assert cache.get_result(KubeObject(metadata=METADATA), ValidationContext()) == 2
