"""The commands of the tutorial on summary statistics run, and give what it says."""

import pandas as pd
import pytest

from tests.docs.test_docs import ROOT, extract_code_blocks, run_command


@pytest.mark.slow
def test_sumstats_tutorial_gives_a_validated_score(tmp_path):
    for block in extract_code_blocks(ROOT / "docs/sumstats-tutorial.md", "sh"):
        run_command(["bash", "-ec", block], tmp_path)
    accuracy = pd.read_csv(tmp_path / "results/metrics.tsv", sep="\t").set_index("model")["r"]
    assert min(accuracy["sumstats"], accuracy["stack"]) > accuracy["mixture"] + 0.05
    assert pd.read_csv(tmp_path / "overlap/sumstats.tsv", sep="\t")["withheld"].item()
    new_accuracy = pd.read_csv(tmp_path / "new.tsv.metrics.tsv", sep="\t")["r"].item()
    assert new_accuracy == pytest.approx(accuracy["stack"], abs=0.1)
