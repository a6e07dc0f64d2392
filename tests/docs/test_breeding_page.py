"""The commands of docs/breeding.md rank simulated candidates."""

import sys

import numpy as np
import pandas as pd
import pytest

from tests.docs.test_docs import ROOT, extract_code_blocks, run_command
from tests.models.breeding_population import simulate_breeding_cohort


@pytest.mark.slow
def test_breeding_page_ranks_candidates_with_reliabilities(tmp_path):
    cohort = simulate_breeding_cohort(300, 500, founder_count=20)
    lines = cohort.table.rename(columns={"IID": "line"}).set_index("line")
    markers = pd.DataFrame(cohort.copies.T.astype(int), lines.index, cohort.variants["id"])
    markers.to_csv(tmp_path / "markers.csv")
    rng = np.random.default_rng(0)
    plot_counts = pd.Series(np.r_[rng.choice([1, 4], 240), np.zeros(60, int)], lines.index)
    plots = lines.loc[lines.index.repeat(plot_counts), ["true"]]
    environments = rng.integers(3, size=len(plots))
    blocks = rng.integers(4, size=len(plots))
    block_effects = 5.0 * np.arange(3)[:, None] + rng.normal(size=(3, 4))
    plots["env"] = np.array(["Field23", "Field24", "Field25"])[environments]
    plots["block"] = blocks + 1
    plots["yield"] = 50 + plots.pop("true") + block_effects[environments, blocks] + rng.normal(size=len(plots))
    plots.to_csv(tmp_path / "plots.csv")

    page = ROOT / "docs/breeding.md"
    for block in extract_code_blocks(page, "sh"):
        run_command(["bash", "-ec", block], tmp_path)
    run_command([sys.executable, "-c", *extract_code_blocks(page, "python")], tmp_path)

    ranked = pd.read_csv(tmp_path / "ranked.csv", index_col="IID").join(lines["true"])
    assert len(ranked) == 300
    assert ranked["genetic"].is_monotonic_decreasing
    assert ranked.loc[plot_counts == 0, "genetic"].corr(ranked["true"]) > 0.5
    assert ranked.groupby(plot_counts)["reliability"].mean().is_monotonic_increasing
    assert 0.8 < ((ranked["genetic"] - ranked["true"]).abs() < 1.645 * ranked["score_sd"]).mean() < 0.98
