import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rayward.api.serve_config import parse_serve_config
from rayward.api.yaml_codec import MAX_DEPTH, MIB, YamlError, dump_all, load_all, load_value

seeded_settings = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[y, N, on, Off, tRUE, ~, 'no']", [True, False, True, False, "tRUE", None, "no"]),
        ("[010, 0o10, 0x10, 1_000, 089, 1e3, 2.0, 2.10]", [8, 8, 16, 1000, 89, 1000, 2, 2.1]),
        ("[1:30, 2030-01-01, 2.46.0, =, 500m]", ["1:30", "2030-01-01", "2.46.0", "=", "500m"]),
        ("[!!str 1, !!int '1', !own 1]", ["1", 1, "1"]),
        ("{1: a, on: b}", {"1": "a", "true": "b"}),
        ("{a: 1, a: 2}", {"a": 2}),
        ("[&x {a: 1}, {<<: *x, a: 2}, {a: 2, <<: *x}]", [{"a": 1}, {"a": 2}, {"a": 1}]),
        ("{<<: [{a: 1}, {a: 2, b: 2}], '<<': 3}", {"a": 1, "b": 2, "<<": 3}),
        ("# nothing", None),
    ],
)
def test_yaml_values_match_kubectl(text, value):
    assert json.dumps(load_value(text)) == json.dumps(value)


def test_yaml_parser_accepts_json_streams_and_surrogate_pairs():
    values = [{"a": "\N{ROCKET}", "b": "\\ud83d\\ude80"}, {"c": {}}]
    documents = load_all("\n".join(json.dumps(value, indent=1) for value in values))
    assert [(document.line, document.value) for document in documents] == [(1, values[0]), (5, values[1])]


@pytest.mark.parametrize(("text", "hint"), [("a:\n\tb: 1", "not tabs"), ("a:\u00a01\nb: 2", "no-break space")])
def test_syntax_error_hint_names_invisible_character(text, hint):
    with pytest.raises(YamlError) as raised:
        load_value(text)
    assert hint in raised.value.hint


def test_document_records_line_of_every_field():
    _, document = load_all("a: 1\n---\n# note\nb: &x\n  c: 1\nd:\n- 1\n- <<: *x\n")
    lines = [document.find_line(path) for path in ([], ["b", "c"], ["d", 1], ["d", 1, "c"], ["d", 0, "absent"])]
    assert lines == [4, 5, 8, 5, 7]


def build_alias_bomb(first, shape):
    return "\n".join(
        [f"a0: &a0 {first}", *(f"a{n + 1}: &a{n + 1} " + shape.replace("X", f"*a{n}") for n in range(200))]
    )


REJECTED = {
    "syntax": ("a: 1\n b: 2", "line 2: mapping values are not allowed"),
    "open quote": ("a: 1\nb: 'x\nc: 2\n", "from line 2"),
    "control character": ("a: 1\nb: \x00", "line 2: control characters"),
    "template": ("name: {{ .Values.name }}", "placeholder"),
    "infinity": ("a: .inf", "JSON cannot hold"),
    "wrong tag": ("a: !!int x", "is not a valid int"),
    "cycle": ("&a [*a]", "no anchor &a"),
    "bad merge": ("<<: 1", "takes a mapping"),
    "size": ("#" * (MIB + 1), "limit of 1 MiB"),
    "values": ("[" + "1," * 60_000 + "]", "limit of 50,000"),
    "nesting": ("[" * 500_000, "limit of 100 levels"),
    "nesting by alias": (build_alias_bomb("x", "[X]"), "limit of 100 levels"),
    "alias bomb": (build_alias_bomb("x", "[X, X, X]"), "aliases expand past"),
    "merge bomb": (build_alias_bomb("{k: v}", "{<<: [X, X]}"), "aliases expand past"),
    "long text by alias": (f"[&a {'x' * 500_000}, *a, *a]", "aliases expand past"),
}


@pytest.mark.parametrize(("text", "cause"), REJECTED.values(), ids=REJECTED)
def test_yaml_error_names_the_cause(text, cause):
    with pytest.raises(YamlError, match=cause):
        load_value(text)


def test_yaml_parser_accepts_maximum_depth():
    text = "[" * MAX_DEPTH + "]" * MAX_DEPTH
    assert load_value(text) == json.loads(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- a", "line 1: the text is not a mapping"),
        ("a: 1\napplications: 1", "line 2"),
        ("applications:\n- a", "line 2"),
    ],
)
def test_serve_config_error_has_line_when_structure_is_invalid(text, cause):
    with pytest.raises(YamlError, match=cause):
        parse_serve_config(text)


FRAGMENTS = [
    "a",
    "1",
    ": ",
    "\n",
    "  ",
    "- ",
    "&x ",
    "*x",
    "<<: ",
    "{",
    "}",
    "[",
    "]",
    ", ",
    '"',
    "!!int ",
    "|",
    "---",
    "? ",
]
texts = st.text(max_size=8) | st.text("ynYN01.e_xo<~-\n ", max_size=4)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@seeded_settings
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=12).map("".join))
def test_yaml_parser_returns_json_or_raises_yaml_error(text):
    try:
        value = load_value(text)
    except YamlError as error:
        assert error.line >= 1
    else:
        assert json.loads(json.dumps(value, allow_nan=False)) == value


def test_dumped_strings_remain_strings_in_other_parsers():
    texts = ["2030-01-01", "2030-01-01T00:00:00Z", "1:30", "=", "<<", "no", "1e3", "010", "500m"]
    assert yaml.safe_load(dump_all([texts])) == texts


@seeded_settings
@given(values)
def test_dumped_values_round_trip(value):
    assert load_value(dump_all([{"key": value}])) == {"key": value}
