"""Chunked reading and line splitting agree with Python's string methods."""

import io
import random

import pytest

from ooc.formats.text.lines import iterate_text_chunks, split_lines


@pytest.mark.parametrize("character_count", [1, 17, 10_000])
@pytest.mark.parametrize("collapse_whitespace", [False, True])
def test_split_lines_matches_str_split_for_any_chunk_size(character_count, collapse_whitespace):
    text = "".join(random.Random(0).choices(' \t\n#"aé', k=2000)) + "a"
    expected = [(" ".join(line.split()) if collapse_whitespace else line) + "\n" for line in text.split("\n")]
    chunks = iterate_text_chunks(io.StringIO(text), character_count, max_line_length=1000)
    assert [line for chunk in chunks for line in split_lines(chunk, collapse_whitespace).to_pylist()] == expected
