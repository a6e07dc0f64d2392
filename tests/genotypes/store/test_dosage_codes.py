"""The encoding of dosages in store format 2: it loses nothing, and its size follows the source's precision."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import ooc
from ooc.kernels.encoding.dosage_codes import decode_chunk, encode_dosage_chunk

FIXTURES = Path(__file__).parent


def read_dosages(genotypes):
    return np.concatenate([block.decode(np.nan) for block in genotypes.stripes])


@pytest.mark.parametrize("sample_count", [1, 3, 32, 67, 1001])
@pytest.mark.parametrize("value_count", [1, 2, 5, 200, 511, 2001, 16384, 32769])
def test_dosage_chunk_round_trips(sample_count, value_count):
    rng = np.random.default_rng(value_count)
    table = np.append(65535, rng.permutation(32769))[:value_count]
    calls = 16384 * rng.integers(3, size=(80, sample_count))
    is_other = rng.random(calls.shape) < np.linspace(-0.2, 2, len(calls))[:, None]
    for dosages in (np.where(is_other, rng.choice(table, calls.shape), calls), rng.choice(table, calls.shape)):
        content = encode_dosage_chunk(dosages.astype(np.uint16)).tobytes()
        actual = np.empty(dosages.shape, np.uint16)
        assert decode_chunk(content, actual)
        np.testing.assert_array_equal(actual, dosages)
        assert not decode_chunk(content[:-8], actual)


@pytest.mark.parametrize(
    ("steps_per_copy", "fractional_rate", "max_bytes"),
    [(100, 1, 1.01), (255, 1, 1.14), (255, 0.2, 0.49), (1000, 0.2, 0.55), (3, 1, 0.39), (255, 0.001, 0.26)],
)
def test_store_of_dosages_is_lossless_and_small(tmp_path, steps_per_copy, fractional_rate, max_bytes):
    rng = np.random.default_rng(0)
    shape = (128, 4000)
    fractions = rng.integers(2 * steps_per_copy + 1, size=shape) / steps_per_copy
    copies = np.where(rng.random(shape) < fractional_rate, fractions, rng.integers(3, size=shape))
    copies[0, 0] = np.nan
    ooc.convert(copies, out=tmp_path / "store")
    expected = np.round(copies * 16384)
    np.testing.assert_array_equal(16384 * read_dosages(ooc.open(tmp_path / "store")), expected)
    np.testing.assert_array_equal(
        zarr.open_array(tmp_path / "store/dosages", mode="r")[:], np.nan_to_num(expected, nan=65535)
    )
    stored_bytes = sum(path.stat().st_size for path in (tmp_path / "store/dosages/c").glob("*/*"))
    assert stored_bytes <= max_bytes * copies.size


def test_store_of_format_2_opens_and_equals_that_of_format_1():
    expected, actual = (ooc.open(FIXTURES / f"format-{version}/dosages.zarr") for version in (1, 2))
    np.testing.assert_array_equal(read_dosages(actual), read_dosages(expected))
    assert actual.variants.equals(expected.variants)
