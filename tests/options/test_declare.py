"""Parsing option values, and which options name files."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ooc.engine.checkpoints.digests import compute_digest
from ooc.options.declare import IntegerParser, NumberParser, parse_options
from ooc.options.groups import PhenotypeOptions


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.from_regex(r"[-+]?([0-9]{1,4}\.?[0-9]{0,4}|\.[0-9]{1,4})([eE][-+]?[0-9])?", fullmatch=True))
def test_number_parser_accepts_every_spelling_that_float_accepts(text):
    assert NumberParser(-1e20)(text) == float(text)


@pytest.mark.parametrize("text", ["", ".", "-", "e5", "1.5", "1,000", "ten"])
def test_integer_parser_rejects_other_text(text):
    with pytest.raises(ValueError, match="whole number"):
        IntegerParser()(text)


def test_compute_digest_depends_on_path_options_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("traits.tsv").write_text("first")
    options = parse_options(PhenotypeOptions, {"pheno": "traits.tsv", "trait": "height"})
    expected = compute_digest(options)
    for name in ["height", "height.log", "auto.log", "traits.tsv.bak"]:
        Path(name).write_text("unrelated")
    assert compute_digest(options) == expected
    Path("traits.tsv").write_text("second version")
    assert compute_digest(options) != expected
