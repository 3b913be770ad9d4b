import pytest

from rayward.core.pods.scheduling import compute_effective_requests, tolerates_taint


def build_container(cpu, **fields):
    return {"resources": {"requests": {"cpu": cpu}}, **fields}


SIDECAR = build_container("2", restartPolicy="Always")


@pytest.mark.parametrize(
    ("fields", "expected_cpu"),
    [
        ({}, 1),
        ({"initContainers": [SIDECAR]}, 3),
        ({"initContainers": [build_container("4"), SIDECAR]}, 4),
        ({"initContainers": [SIDECAR, build_container("4")]}, 6),
        ({"overhead": {"cpu": "1"}}, 2),
        ({"resources": {"requests": {"cpu": "5"}}}, 5),
        ({"resources": {"limits": {"cpu": "5"}}}, 1),
        ({"containers": [{"resources": {"limits": {"cpu": "7", "memory": "invalid"}}}]}, 7),
    ],
)
def test_effective_requests_match_scheduler(fields, expected_cpu):
    assert compute_effective_requests({"containers": [build_container("1")], **fields}) == {"cpu": expected_cpu}


@pytest.mark.parametrize(
    ("toleration", "value", "expected"),
    [
        ({"operator": "Exists"}, "yes", True),
        ({"key": "spot", "value": "yes"}, "yes", True),
        ({"key": "spot", "value": "no"}, "yes", False),
        ({"key": "spot", "value": "no"}, None, True),
        ({"key": "spot"}, "", True),
        ({"key": "gpu", "operator": "Exists"}, None, False),
        ({"key": "spot", "operator": "Exists", "effect": "NoExecute"}, None, False),
    ],
)
def test_toleration_matches_key_value_and_effect(toleration, value, expected):
    assert tolerates_taint({"tolerations": [toleration]}, "spot", value) is expected
