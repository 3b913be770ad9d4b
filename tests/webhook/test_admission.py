from hypothesis import given
from hypothesis import strategies as st

from rayward.api.validation import ValidationContext
from rayward.webhook.admission import AdmissionRequest, find_new_errors, needs_review
from tests.harness.manifests import build_group, build_ray_cluster

sizes = st.integers(-2, 3)
bounds = st.lists(st.fixed_dictionaries({"replicas": sizes, "minReplicas": sizes, "maxReplicas": sizes}), max_size=4)


def build_groups(sizes):
    return [build_group(f"g{index}", **fields) for index, fields in enumerate(sizes)]


@given(bounds, st.randoms())
def test_update_adds_no_error_when_groups_are_reordered_removed_or_suspended(sizes, random):
    groups = build_groups(sizes)
    edited = [build_group("valid"), *random.sample(groups, random.randint(0, len(groups)))]
    request = AdmissionRequest(
        uid="1", object=build_ray_cluster("c", *edited, suspend=True), old_object=build_ray_cluster("c", *groups)
    )
    assert not [
        field_error for field_error in find_new_errors(request, ValidationContext()) if field_error.is_blocking()
    ]


@given(bounds)
def test_update_is_rejected_when_invalid_group_is_added(sizes):
    groups = build_groups(sizes)
    updated = build_ray_cluster("c", *groups, build_group("bad", minReplicas=3, maxReplicas=1))
    request = AdmissionRequest(uid="1", object=updated, old_object=build_ray_cluster("c", *groups))
    assert any(field_error.is_blocking() for field_error in find_new_errors(request, ValidationContext()))


def test_review_is_skipped_for_finalizer_changes_and_terminating_objects():
    old = build_ray_cluster("c")
    assert not needs_review(
        AdmissionRequest(uid="1", object=old, old_object=old | {"metadata": {"name": "c", "finalizers": ["a"]}})
    )
    terminating = build_ray_cluster("c", build_group(replicas=-1)) | {
        "metadata": {"name": "c", "deletionTimestamp": "2030-01-01T00:00:00Z"}
    }
    assert not needs_review(AdmissionRequest(uid="1", object=terminating, old_object=old))
    assert needs_review(AdmissionRequest(uid="1", object=old))
