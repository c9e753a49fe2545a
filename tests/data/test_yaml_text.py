import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data.yaml_text import parse_yaml, read_yaml


def doubling(template):
    return "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {template.replace('A', f'*a{n}')}\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[no, on, 010, 2024_01, 1e-3, 1:30]", ["no", "on", "010", "2024_01", "1e-3", "1:30"]),
        ("{a: , b: ~, c: null}", dict.fromkeys("abc")),
        ("{a: 'null', b: '', null: !!str ~}", {"a": "null", "b": "", "null": "~"}),
        ("# nothing", None),
        (yaml.safe_dump("caf\udce9"), "caf\udce9"),
        ("---\na: 1\n---\n", {"a": "1"}),
        ("- &x {a: 1, b: 1}\n- {a: 2, <<: [{b: 3}, *x]}", [{"a": "1", "b": "1"}, {"a": "2", "b": "3"}]),
    ],
)
def test_scalars_stay_text(text, expected):
    assert parse_yaml(text) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_parser_tells_the_encoding(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("names: [猫, 🐈]\r\n".encode(encoding))
    assert read_yaml(tmp_path / "a.yaml") == {"names": ["猫", "🐈"]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: [1", r"line \d"),
        ("a: 1\na: 2", "line 2: a is given twice"),
        ("a: 1\n---\na: 2", "second document"),
        ("[a]: 1", "key must be text"),
        ("<<: a", "only mappings"),
        ("a: !!python/object/apply:os.getcwd []", "not plain data"),
        ("&a [*a]", "not defined"),
        ("a: é", "UTF-8"),
        ("[" * 100_000, "nested more than 32"),
        ("- &a " + "[" * 20 + "]" * 20 + "\n- " + "[" * 20 + "*a" + "]" * 20, "nested more than 32"),
        (doubling("[A, A]"), "aliases expand"),
        (doubling("{<<: [A, A, A, A]}"), "aliases expand"),
        (f"[&a {'x' * 10_000}{', *a' * 1000}]", "aliases expand"),
    ],
    ids=lambda value: value[:20],
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "a.yaml").write_bytes(content.encode("latin-1"))
    with pytest.raises(ValueError, match=rf"a\.yaml.*{cause}"):
        read_yaml(tmp_path / "a.yaml")


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.recursive(
        st.none() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=10
    )
)
def test_what_pyyaml_writes_comes_back(content):
    assert parse_yaml(yaml.safe_dump([content, content])) == [content, content]
