import pytest
from msgspec.structs import replace

from rayward.api.kinds import POD
from rayward.api.meta import ObjectMeta
from rayward.core.patches import apply_patch, build_add_operation, delete_object, format_annotation_path
from rayward.core.plan import Cause, Plan

CAUSE = Cause("Reason", "Message")
METADATA = ObjectMeta(name="pod", uid="uid", resource_version="7")


def test_plan_is_immutable_when_built_from_lists():
    deletion = delete_object(POD, METADATA, cause=CAUSE, backoff_key="key")
    plan = replace(Plan(stages=[[deletion]]), events=[CAUSE])
    assert (plan.stages, plan.events) == (((deletion,),), (CAUSE,))
    with pytest.raises(AttributeError):
        plan.requeue_at = 1


@pytest.mark.parametrize(("only_if_unchanged", "expected_version"), [(False, ""), (True, "7")])
def test_deletion_has_version_precondition_only_when_requested(only_if_unchanged, expected_version):
    deletion = delete_object(POD, METADATA, only_if_unchanged=only_if_unchanged, cause=CAUSE, backoff_key="key")
    assert (deletion.name, deletion.uid, deletion.resource_version) == ("pod", "uid", expected_version)


@pytest.mark.parametrize("key", ["plain", "rayward.io/hosts", "a~1b/~0"])
def test_annotation_path_escapes_key(key):
    operation = build_add_operation(format_annotation_path(key), "value")
    assert apply_patch({}, [operation]) == {"metadata": {"annotations": {key: "value"}}}
