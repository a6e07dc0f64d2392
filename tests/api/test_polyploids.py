"""Polyploid genotypes and markers without alleles, from files to predictions, against dense float64 arithmetic."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.errors import InputError


def draw_cohort(ploidy):
    """Return copies (variants, samples) of unlinked markers, and a trait with a heritability of 0.6."""
    rng = np.random.default_rng(ploidy)
    copies = rng.binomial(ploidy, rng.uniform(0.1, 0.9, (120, 1)), (120, 300))
    genetic = rng.standard_normal(120) @ copies
    copies = pd.DataFrame(copies, [f"w{index}" for index in range(120)], [f"k{index}" for index in range(300)])
    trait = genetic / genetic.std() * np.sqrt(0.6) + rng.standard_normal(300) * np.sqrt(0.4)
    return copies, pd.DataFrame({"IID": copies.columns, "y": trait})


def write_vcf(path, copies, ploidy, field="GT"):
    """Write `copies` with A as REF and G as ALT."""
    lines = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=1>",
        f'##FORMAT=<ID={field},Number=1,Type={"String" if field == "GT" else "Float"},Description="">',
    ]
    lines.append("\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *copies.columns]))
    for position, (marker, row) in enumerate(copies.iterrows(), 1):
        cells = ["/".join("0" * (ploidy - count) + "1" * count) if field == "GT" else str(count) for count in row]
        lines.append("\t".join([f"1\t{position}\t{marker}\tA\tG\t.\t.\t.\t{field}", *cells]))
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(autouse=True)
def work_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("ploidy", [4, 6])
def test_open_gives_polyploid_copies_from_every_format(tmp_path, program, ploidy):
    copies, _ = draw_cohort(ploidy)
    copies.to_csv("g.csv")
    subprocess.run(
        [program("bcftools"), "view", "-Ob", "-o", "g.bcf", write_vcf(tmp_path / "g.vcf", copies, ploidy)], check=True
    )
    ooc.convert("g.csv", ploidy=ploidy, out="g.zarr")
    sources = {
        "g.vcf": None,
        "g.bcf": None,
        "g.zarr": None,
        "g.csv": ploidy,
        write_vcf(tmp_path / "d.vcf", copies, ploidy, "DS"): ploidy,
    }
    for source, requested_ploidy in [*sources.items(), (copies, ploidy)]:
        np.testing.assert_allclose(ooc.open(source, ploidy=requested_ploidy).to_dask().compute(), copies, atol=2e-4)
    for source in ("g.vcf", "g.zarr", "g.csv"):
        with pytest.raises(InputError, match="ploidy"):
            ooc.open(source, ploidy=2)


def test_statistics_of_tetraploids_are_per_copy():
    copies, pheno = draw_cohort(4)
    frequency = copies.mean(axis=1).to_numpy() / 4
    variants = ooc.qc(copies, ploidy=4, maf=0.2004).variants
    np.testing.assert_allclose(variants["alt_freq"], frequency)
    np.testing.assert_array_equal(variants["failed"] == "maf", np.minimum(frequency, 1 - frequency) < 0.2004)
    standardized = (copies.T.to_numpy() - 4 * frequency) / np.sqrt(4 * frequency * (1 - frequency))
    np.testing.assert_allclose(ooc.grm(copies, ploidy=4).matrix, standardized @ standardized.T / 120, atol=1e-5)
    slopes = [np.polyfit(row, pheno["y"], 1)[0] for row in copies.to_numpy()]
    np.testing.assert_allclose(
        ooc.gwas(copies, ploidy=4, pheno=pheno, trait="y", pcs=0)["y"]["beta"], slopes, atol=1e-5
    )


def test_predict_applies_a_tetraploid_model_only_to_tetraploids():
    copies, pheno = draw_cohort(4)
    copies.iloc[:, :250].T.to_csv("training.csv")
    candidates = copies.iloc[::-1, 250:]
    candidates.to_csv("candidates.csv")
    options = {"pheno": pheno, "trait": "y", "model": "gblup", "pcs": 0, "settings": {"gblup": {"h2": 0.6}}}
    ooc.fit("training.csv", ploidy=4, out="model", **options)
    model = ooc.load_model("model")
    genetic = model.predict("candidates.csv").predictions["genetic"]
    frequency = copies.iloc[:, :250].mean(axis=1).to_numpy() / 4
    z = (copies.T.to_numpy() - 4 * frequency) / np.sqrt(4 * frequency * (1 - frequency) * 120)
    response = pheno["y"][:250] - pheno["y"][:250].mean()
    expected = z[250:] @ z[:250].T @ np.linalg.solve(z[:250] @ z[:250].T + np.eye(250) * 0.4 / 0.6, response)
    assert np.corrcoef(genetic, expected)[0, 1] > 0.9999
    assert genetic.std(ddof=0) == pytest.approx(expected.std(), rel=0.2)  # `fit` rescales by cross-validation
    model.export("weights.txt")
    scores = ooc.score("candidates.csv", ploidy=4, weights="weights.txt").scores["SCORE1_SUM"]
    np.testing.assert_allclose(scores - scores.mean(), genetic - genetic.mean(), atol=1e-4)
    with pytest.raises(InputError, match="trained at ploidy 4"):
        model.predict((candidates + 1) // 3 + (candidates == 4))


def test_predict_matches_markers_by_id_and_refuses_another_allele_coding(tmp_path):
    copies, pheno = draw_cohort(2)
    model = ooc.fit(copies, pheno=pheno, trait="y", model="gblup", out="model") and ooc.load_model("model")
    expected = model.predict(copies).predictions["genetic"]
    (copies[::-1] - 1).T.to_csv("centered.csv")
    for source in ("centered.csv", write_vcf(tmp_path / "g.vcf", copies, 2)):
        np.testing.assert_allclose(model.predict(source).predictions["genetic"], expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(copies[["k7"]]).predictions["genetic"], expected[7], atol=1e-5)
    minor_allele_counts = copies.where(copies.mean(axis=1) < 1, 2 - copies, axis=0)
    for recoded in (2 - copies, minor_allele_counts, write_vcf(tmp_path / "r.vcf", 2 - copies, 2)):
        with pytest.raises(InputError, match="allele coding differs"):
            model.predict(recoded)
    reversed_scores = model.predict(2 - copies, coding_check=False).predictions["genetic"]
    assert np.corrcoef(reversed_scores, expected)[0, 1] == pytest.approx(-1)


def test_score_matches_weights_to_markers_without_alleles_by_id(tmp_path):
    copies, _ = draw_cohort(2)
    weights = pd.DataFrame({"marker": copies.index, "effect": np.random.default_rng(1).standard_normal(120)})
    weights[::-1].to_csv("weights.csv", index=False)
    scores = ooc.score(copies, weights="weights.csv").scores["SCORE1_SUM"]
    np.testing.assert_allclose(scores, weights["effect"].to_numpy() @ copies.to_numpy(), atol=1e-4)
    with pytest.raises(InputError, match="allele"):
        ooc.score(write_vcf(tmp_path / "g.vcf", copies, 2), weights="weights.csv")


def test_score_orients_a_matrix_by_the_markers_of_the_weights():
    rng = np.random.default_rng(2)
    family = draw_cohort(2)[0].map(lambda _: rng.binomial(2, 0.5))
    weights = pd.DataFrame({"marker": family.index, "effect": rng.standard_normal(120)})
    for name, table in [("markers.csv", family), ("samples.csv", family.T)]:
        table.to_csv(name)
        scores = ooc.score(name, weights=weights).scores["SCORE1_SUM"]
        np.testing.assert_allclose(scores, weights["effect"].to_numpy() @ family.to_numpy(), atol=1e-4)


@pytest.mark.parametrize(("field", "coefficients"), [("GP", np.arange(5)), ("HDS", np.ones(4))])
@pytest.mark.parametrize("has_gt", [False, True])
def test_open_gives_expected_tetraploid_copies_from_probabilities(tmp_path, field, coefficients, has_gt):
    values = np.random.default_rng(3).dirichlet(np.ones(len(coefficients)), (6, 8)).round(4)
    cells = pd.DataFrame([[",".join(map(str, call)) for call in row] for row in values]).add_prefix("k")
    cells.iloc[2, 3] = "."
    expected = values @ coefficients
    expected[2, 3] = 1 if has_gt else np.nan
    path = write_vcf(tmp_path / "g.vcf", "0/0/0/1:" + cells if has_gt else cells, 4, field)
    if has_gt:
        path.write_text(path.read_text().replace(f"\t{field}\t", f"\tGT:{field}\t"))
    np.testing.assert_allclose(ooc.open(path, ploidy=None if has_gt else 4).to_dask().compute(), expected, atol=2e-3)


def test_gwas_gives_effects_per_copy_of_haploids(tmp_path):
    copies, pheno = draw_cohort(1)
    slopes = [np.polyfit(row, pheno["y"], 1)[0] for row in copies.to_numpy()]
    for source in (copies, write_vcf(tmp_path / "h.vcf", copies, 1), write_vcf(tmp_path / "d.vcf", 2 * copies, 2)):
        table = ooc.gwas(source, ploidy=1, pheno=pheno, trait="y", pcs=0)["y"]
        np.testing.assert_allclose(table["beta"], slopes, atol=1e-5)
        np.testing.assert_allclose(table["alt_freq"], copies.mean(axis=1), atol=1e-6)
    dosages = write_vcf(tmp_path / "ds.vcf", copies, 1, "DS")
    np.testing.assert_allclose(ooc.open(dosages, ploidy=1).to_dask().compute(), copies)
