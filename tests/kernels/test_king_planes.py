"""Both kernels of KING's distance against a dense table, whichever this CPU uses."""

import numpy as np
import pytest

from ooc.kernels.blocks import DosageBlock
from ooc.kernels.products import king, king_planes

CODE_DISTANCES = np.array([[0, 1, 4, 0], [1, 0, 1, 1], [4, 1, 0, 0], [0, 1, 0, 0]])


@pytest.mark.parametrize("module", [king, king_planes])
@pytest.mark.parametrize(("rows", "columns"), [(range(200, 301), range(301)), (range(90, 95), range(7, 10))])
def test_add_distances_matches_a_dense_sum(monkeypatch, module, rows, columns):
    monkeypatch.setattr(king, "is_compiled_with", lambda feature: False)
    calls = np.random.default_rng(0).integers(4, size=(150, rows.stop))
    block = DosageBlock.from_data(np.where(calls == 3, 65535, calls * 16384).astype(np.uint16), len(calls)).to_calls()
    out = np.ones((-(-len(rows) // 64), len(columns), 64), np.int32)
    row_words, column_words = (block.take_samples(np.array(samples)).data for samples in (rows, columns))
    module.add_distances(row_words, column_words, rows.start - columns.start, out)
    actual = out.transpose(0, 2, 1).reshape(-1, len(columns))[: len(rows)]
    expected = 1 + CODE_DISTANCES[calls[:, rows, None], calls[:, None, columns]].sum(axis=0)
    is_below_diagonal = np.array(rows)[:, None] > columns
    np.testing.assert_array_equal(actual[is_below_diagonal], expected[is_below_diagonal])
