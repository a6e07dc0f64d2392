"""Tables that are formatted on several threads."""

import numpy as np
import pandas as pd

from ooc.engine.session import open_session
from ooc.formats.writers.tsv import write_table
from ooc.options.resources import ResourceOptions


def test_write_table_keeps_the_row_order_on_several_threads(tmp_path):
    values = np.arange(40_001)
    frame = pd.DataFrame({"IID": [f"s{value}" for value in values], "x": np.where(values % 7, values + 0.5, np.nan)})
    with open_session(ResourceOptions(threads=3)):
        write_table(frame, tmp_path / "table.tsv")
    assert (tmp_path / "table.tsv").read_text() == frame.to_csv(sep="\t", index=False, na_rep="NA")
