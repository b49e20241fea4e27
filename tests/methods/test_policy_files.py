"""Policies in TOML and JSON."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unifreeze as uf
from support import mlp_spec

FIXTURES = Path(__file__).parents[1] / "fixtures"
SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
SAMPLE = """# Für den Kopf
[[rule]]
freeze = "*"

[[rule]]
unfreeze = ["b", { role = "bias" }, { regex = "^fc\\\\." }]
"""
MEANT = uf.Policy().freeze("*").unfreeze("b", uf.role("bias"), re.compile(r"^fc\."))


def loaded(folder, content, name="policy.toml"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return uf.Policy.load(folder / name)


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_version_1_files_keep_their_meaning(suffix):
    assert uf.Policy.load(FIXTURES / f"policy-v1.{suffix}") == (
        uf.Policy()
        .freeze()
        .unfreeze("layer4", uf.role("bias", "norm_bias"), re.compile(r"^fc\.", re.I))
        .freeze(uf.through("layer1") & ~uf.kind("norm"))
        .unfreeze("embed", rows=[3, 5])
        .freeze("head", rows=slice(2, None))
    )


def test_a_file_decides_what_trains(uf_engine, tmp_path):
    block = uf.build(mlp_spec(), engine=uf_engine).apply_policy(loaded(tmp_path, SAMPLE))
    assert [path for path, on in block.get_trainable().items() if not on] == ["a.weight"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_policy(tmp_path, encoding, newline):
    assert loaded(tmp_path, SAMPLE.replace("\n", newline).encode(encoding)) == MEANT
    MEANT.save(tmp_path / "clean.json")
    text = (tmp_path / "clean.json").read_text().replace("\n", newline)
    assert loaded(tmp_path, text.encode(encoding), "other.json") == MEANT


@pytest.mark.parametrize(("comment", "encoding"), [("größe", "cp1252"), ("表の頭", "shift_jis")])
def test_only_a_comment_may_be_in_another_encoding(tmp_path, comment, encoding):
    other = comment.encode(encoding)
    rule = '[[rule]]\nfreeze = "größe" # '.encode() + other + b"\nrows = [1]"
    assert loaded(tmp_path, rule) == uf.Policy().freeze("größe", rows=[1])
    with pytest.raises(uf.PolicyError, match="as UTF-8"):
        loaded(tmp_path, b'[[rule]]\nfreeze = "' + other + b'"')


def test_pasted_spaces_and_other_spellings_of_numbers_do_not_matter(tmp_path):
    text = 'version = "1"\n[[rule]]\nfreeze\u00a0= "a"\nrows = [1.0, 2]'
    assert loaded(tmp_path, text) == uf.Policy().freeze("a", rows=[1, 2])


def test_the_case_of_keys_does_not_matter_but_that_of_paths_does(tmp_path):
    text = re.sub("rule|unfreeze|freeze|role|regex", lambda key: key[0].upper(), SAMPLE)
    assert loaded(tmp_path, text) == MEANT
    assert loaded(tmp_path, text.replace('"b"', '"B"')) != MEANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[rule]]\nunfreze = "a"', 'Rule 1: Unknown key "unfreze". Nearest: unfreeze'),
        ('[[rules]]\nfreeze = "a"', 'Unknown key "rules". Nearest: rule'),
        ('[[rule]]\nfreeze = { rol = "bias" }', 'Unknown key "rol". Nearest: role'),
        ('[[rule]]\nfreeze = { role = "biases" }', "Nearest: bias"),
        ('[[rule]]\nfreeze = "a"\nunfreeze = "b"', "Give each its own rule"),
        ('[[rule]]\nfreeze = "a"\n[[Rule]]\nfreeze = "b"', "given twice"),
        ('{"rule": [{"freeze": "a", "freeze": "b"}]}', "given twice"),
        ("[[rule]]\nfreeze = false", "not a selector"),
        ('[[rule]]\nfreeze = { role = "bias", kind = "norm" }', "exactly one"),
        ('[[rule]]\nfreeze = { regex = "(" }', "not a regular expression"),
        ('[[rule]]\nfreeze = "a"\nrows = [1.5]', "whole numbers"),
        ('[[rule]]\nfreeze = "a"\nrows = [true, 2]', "mixes numbers and booleans"),
        ('[[rule]]\nfreeze = "a"\nrows = { step = 0 }', "step other than 0"),
        ("version = 3\nstages = []", "version 3.*Upgrade"),
        ("[[rule]]\nfreeze = layer1", "not valid TOML.*line 2"),
        ("", "no list of rules"),
        pytest.param('{"rule": ' + "[" * 100_000, "not valid JSON", id="deep"),
    ],
)
def test_a_faulty_file_is_an_error_that_names_the_fault(tmp_path, text, message):
    with pytest.raises(uf.PolicyError, match=f"policy.toml.*{message}"):
        loaded(tmp_path, text)


def test_a_missing_file_is_a_policy_error(tmp_path):
    with pytest.raises(uf.PolicyError, match="Check the path"):
        uf.Policy.load(tmp_path / "none.toml")


@pytest.mark.parametrize("selector", [int, lambda p: True, re.compile(b"a")])
def test_a_selector_that_is_not_data_is_refused_and_the_old_file_stays(tmp_path, selector):
    MEANT.save(tmp_path / "policy.toml")
    with pytest.raises(uf.PolicyError, match="Python object"):
        uf.Policy().freeze("a", selector).save(tmp_path / "policy.toml")
    assert uf.Policy.load(tmp_path / "policy.toml") == MEANT


def test_saving_needs_a_suffix_that_names_the_format(tmp_path):
    with pytest.raises(uf.PolicyError, match=r"\.toml or \.json"):
        MEANT.save(tmp_path / "policy.yaml")


def test_a_schedules_policy_and_numpy_rows_can_be_saved(tmp_path):
    policy = uf.Schedule.unfreezing(["b", "a"]).at(0).freeze("b", rows=slice(np.int64(2)))
    policy.save(tmp_path / "policy.json")
    assert uf.Policy.load(tmp_path / "policy.json") == policy


selectors = st.recursive(
    st.text(max_size=6)
    | st.sampled_from([uf.role("bias"), uf.role("weight", "other"), uf.kind("norm", "conv")])
    | st.builds(re.compile, st.sampled_from([r"^a\.", "(?s)b"]), st.sampled_from([0, re.I | re.A])),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.builds(uf.through, inner)
        | st.builds(lambda a: ~uf.select(a), inner)
        | st.builds(lambda a, b: uf.select(a) & b, inner, inner)
    ),
    max_leaves=4,
)
bounds = st.none() | st.integers(1, 9)
rows = (
    st.none()
    | st.lists(st.integers(-9, 9), min_size=1, max_size=3)
    | st.lists(st.booleans(), min_size=1, max_size=3)
    | st.builds(slice, bounds, bounds, bounds)
)


@SEEDED
@given(st.lists(st.tuples(st.booleans(), st.lists(selectors, max_size=2), rows), max_size=3))
def test_every_policy_of_data_comes_back_equal(tmp_path_factory, rules):
    policy = uf.Policy()
    for free, chosen, some in rules:
        policy = (policy.unfreeze if free else policy.freeze)(*chosen, rows=some)
    for name in ("any.toml", "any.json"):
        policy.save(file := tmp_path_factory.getbasetemp() / name)
        assert uf.Policy.load(file) == policy


keys = st.sampled_from(["regex", "flags", "role", "kind", "through", "all", "not", "start", "x"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@SEEDED
@given(anything, anything, st.binary(max_size=30))
def test_any_other_content_gives_a_policy_or_a_policy_error(tmp_path_factory, a, b, junk):
    documents = [a, {"rule": a}, {"rule": [{"freeze": a}]}, {"rule": [{"freeze": "a", "rows": b}]}]
    for content in [*map(json.dumps, documents), junk]:
        with suppress(uf.PolicyError):
            assert isinstance(loaded(tmp_path_factory.getbasetemp(), content), uf.Policy)
