import pytest

from rayward.core.label_selectors import matches_requirement


@pytest.mark.parametrize(
    ("key", "operator", "values", "expected"),
    [
        ("zone", "In", ["a", "b"], True),
        ("absent", "In", ["a"], False),
        ("zone", "NotIn", ["a"], False),
        ("absent", "NotIn", ["a"], True),
        ("zone", "Exists", [], True),
        ("zone", "DoesNotExist", [], False),
        ("cores", "Gt", ["7"], True),
        ("cores", "Gt", ["8"], False),
        ("cores", "Lt", ["10"], True),
        ("cores", "Gt", [], False),
        ("zone", "Lt", ["1"], False),
        ("absent", "Lt", ["1"], False),
        ("cores", "Unknown", ["9"], False),
    ],
)
def test_requirement_matches_as_in_kubernetes(key, operator, values, expected):
    assert matches_requirement(key, operator, values, {"zone": "a", "cores": "8"}) is expected
