"""The report of cross-validation: its content, its size, and its rendering in a browser."""

import os
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from sklearn import calibration, metrics

import ooc
from ooc.errors import InputError
from ooc.report.layout import MAX_TRAIT_CHAPTERS, write_report
from ooc.report.report_data import ReportContext, ReportData, TraitReportData
from ooc.report.sections.diagnostics import compute_calibration_points, compute_roc_points, describe_tuning
from ooc.report.summary_text import summarize_best_model
from ooc.validation.evaluation.comparisons import compare_models
from ooc.validation.evaluation.metrics import compute_metrics
from tests.cohorts import simulate_cohort

MARKUP = "<img/src=x/onerror=document.title=1>&amp;{{7*7}}"
GROUP = "</svg><script>document.title=2</script>"
COVARIATE = "<b>age</b>"
LONG = "Größe_" * 30
MODELS = "ancestry,prs,prs.unadj"


@pytest.fixture(scope="module")
def single_trait_run(tmp_path_factory):
    """One binary trait, in a cohort with 40 pairs of twins."""
    cohort = simulate_cohort(400, 1500, seed=1, causal_fraction=0.004)
    output_directory = tmp_path_factory.mktemp("one")
    cohort.copies[:, :40] = cohort.copies[:, 40:80]
    cohort.copies[:3] = 0
    options = {"pheno": cohort.table, "trait": "disease", "covar": "sex", "group": "group", "pcs": 2, "folds": 4}
    return ooc.cross_validate(
        cohort.open(), model=MODELS, maf=0.02, relative_threshold=0.5, out=output_directory, **options
    ), output_directory


@pytest.fixture(scope="module")
def multi_trait_run(tmp_path_factory):
    """Two traits. Every name from a user's file contains markup or is very long."""
    cohort = simulate_cohort(seed=2)
    output_directory = tmp_path_factory.mktemp("several")
    table = cohort.table.rename(columns={"y": MARKUP, "disease": LONG, "age": COVARIATE}).replace("north", GROUP)
    options = {"pheno": table, "trait": [MARKUP, LONG], "covar": [COVARIATE], "group": "group", "folds": 3}
    return ooc.cross_validate(cohort.open(), model=MODELS, out=output_directory, **options), output_directory


@pytest.fixture(scope="module")
def browser(program, tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path_factory.mktemp('profile')}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def test_report_has_the_expected_content_in_order(single_trait_run):
    result, output_directory = single_trait_run
    page = (output_directory / "report.html").read_text()
    best = result.metrics.loc[result.metrics["r"].idxmax()]
    expected_phrases = [
        f"The best model is {best['model']}, with r = {best['r']:.3f}",
        f"Its AUC is {best['auc']:.3f}",
        "The PCs alone reach",
        "have a relative in their training set",
        "Accuracy in the",
        "in each group",
        "Risk by decile",
        "Samples on PC1 and PC2, by group",
        "Genomic relationships of 79,800 pairs",
        "Accuracy by p-value threshold",
        "Accuracy by variants",
        "Calibration, with",
        "ROC curves",
        "3 monomorphic",
        "minor allele frequency of at least 0.02",
        "The covariates were sex",
        "4 random folds, stratified",
    ]
    offsets = [page.index(phrase) for phrase in expected_phrases]
    assert offsets == sorted(offsets)
    bins = result.tables["relationships"]
    assert bins["pairs"][bins["low"] > 0.6].sum() == 40


def test_report_writes_every_figure_to_a_file(multi_trait_run):
    _, output_directory = multi_trait_run
    page = (output_directory / "report.html").read_text()
    files = sorted((output_directory / "figures").iterdir())
    assert len(files) == page.count("<figure>") > 10
    for file in files:
        assert file.read_text().strip() in page
        assert not list(ElementTree.parse(file).iterfind(".//{*}script"))


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
@pytest.mark.parametrize("run", ["single_trait_run", "multi_trait_run"])
def test_report_is_self_contained_and_fits_the_viewport(browser, request, tmp_path, run, width):
    (tmp_path / "moved.html").write_bytes((request.getfixturevalue(run)[1] / "report.html").read_bytes())
    viewport = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", viewport)
    browser.get((tmp_path / "moved.html").as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.find_element("css selector", "figure svg").rect["y"] < 800
    find_clipped_text_script = """return [...document.querySelectorAll('svg text')].filter(text => {
        const box = text.getBoundingClientRect(), svgBox = text.closest('svg').getBoundingClientRect();
        return box.left < svgBox.left - 1 || box.right > svgBox.right + 1 || box.bottom > svgBox.bottom + 1;
    }).map(text => text.textContent)"""
    assert browser.execute_script(find_clipped_text_script) == []
    browser.find_element("link text", "Methods").click()
    assert browser.find_element("css selector", ":target h2").text == "Methods"


@pytest.mark.slow
def test_report_escapes_user_names_in_a_browser(browser, multi_trait_run):
    browser.get((multi_trait_run[1] / "report.html").as_uri())
    assert browser.title == "Predicting 2 traits"
    assert browser.find_elements("css selector", "script, img, p b") == []
    assert [heading.text for heading in browser.find_elements("tag name", "h2")][1:3] == [MARKUP, LONG]
    text = browser.execute_script("return document.body.textContent")
    assert GROUP in text
    assert f"The covariates were {COVARIATE}." in text


def simulate_result_tables(samples, traits=1, noise=(1, 3)):
    """Return the result tables of two models on binary traits. `noise` divides the signal of each model."""
    rng = np.random.default_rng(0)
    signal = rng.normal(size=samples * traits)
    table = pd.DataFrame({"trait": np.repeat(np.arange(traits), samples).astype(str), "baseline": 0.5})
    table["observed"] = (signal + rng.normal(size=len(table)) > 0) * 1.0
    for model, noise_scale in zip("ab", noise, strict=True):
        table[model] = 1 / (1 + np.exp(-signal / noise_scale - rng.normal(size=len(table))))
    metric_table = compute_metrics(table, ["a", "b"], dict.fromkeys(table["trait"].unique()))
    return {"predictions": table, "metrics": metric_table, "comparisons": compare_models(table, ["a", "b"])}


def render_report(tables, run, directory, context):
    (directory / "figures").mkdir(exist_ok=True)
    write_report(lambda name: directory / name, ReportData(tables, [], run, context))
    return (directory / "report.html").read_text()


def test_report_size_does_not_grow_with_sample_count(single_trait_run, tmp_path):
    sizes = []
    for samples in (3000, 200_000):
        pcs = pd.DataFrame(np.random.default_rng(0).normal(size=(samples, 4))).add_prefix("PC")
        context = ReportContext(pcs, pd.Series(np.arange(samples) % 20))
        sizes.append(len(render_report(simulate_result_tables(samples), single_trait_run[0].run, tmp_path, context)))
    assert sizes[1] < 1.02 * sizes[0] < 200_000


def test_report_overview_lists_traits_without_a_chapter(single_trait_run, tmp_path):
    page = render_report(
        simulate_result_tables(60, MAX_TRAIT_CHAPTERS + 3), single_trait_run[0].run, tmp_path, ReportContext()
    )
    assert len(re.findall(r"<h2>\d+</h2>", page)) == MAX_TRAIT_CHAPTERS
    assert len(set(re.findall(r"<tr><td>(\d+)</td>", page))) == MAX_TRAIT_CHAPTERS + 3


@pytest.mark.parametrize(
    ("noise", "phrase"),
    [((1, 3), "clearly ahead of b"), ((1, 1), "not clearly ahead of"), ((1e6, 1e6), "No model predicts clearly")],
)
def test_summarize_best_model_claims_only_significant_differences(noise, phrase):
    tables = simulate_result_tables(2000, noise=noise)
    summary = " ".join(summarize_best_model(tables["metrics"], tables["comparisons"]))
    assert phrase in summary
    assert ("not clearly" in summary) == ("not clearly" in phrase)


def test_roc_and_calibration_points_match_scikit_learn():
    table = simulate_result_tables(1000)["predictions"]
    score = table["a"].round(2).to_numpy()
    case = table["observed"].to_numpy()
    np.testing.assert_allclose(
        compute_roc_points(score, case == 1), metrics.roc_curve(case, score, drop_intermediate=False)[:2]
    )
    expected = calibration.calibration_curve(case, table["a"], n_bins=10, strategy="quantile")
    np.testing.assert_allclose(compute_calibration_points(table["a"].to_numpy(), case), expected[::-1])


def test_describe_tuning_omits_settings_that_some_folds_did_not_reach():
    path = pd.DataFrame({"penalty": [1, 0.1, 0.01, 0.001], "variants": [1, 9, 90, 900], "folds": [5, 5, 5, 2]})
    curves = path.merge(pd.DataFrame({"top": [1000, 5000]}), "cross").assign(
        trait="y", model="m", setting="", n=9, r=0.1
    )
    _, by_penalty, by_count = describe_tuning(TraitReportData("y", {"curves": curves}, []))
    for figure in (by_penalty, by_count):
        assert "m top=5000" in figure.svg
        assert [len(line.split()) for line in re.findall(r'points="([^"]*)"[^>]*width="2"', figure.svg)][-2:] == [3, 3]


def test_cv_rejects_an_unknown_group_column_and_writes_nothing(tmp_path):
    cohort = simulate_cohort(100, 20)
    with pytest.raises(InputError, match="no column 'grop'"):
        ooc.cross_validate(
            cohort.open(), pheno=cohort.table, trait="y", model="prs", group="grop", out=tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_report_is_written_without_pcs_covariates_or_signal(tmp_path):
    cohort = simulate_cohort(60, 20, h2=0)
    ooc.cross_validate(cohort.open(), pheno=cohort.table, trait="age", model="ancestry", pcs=0, folds=3, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "No model predicts clearly" in page
    assert not re.search(r"\b(nan|inf)\b", page)


def test_cv_rejects_overwriting_an_edited_figure_before_reading_genotypes(tmp_path, caplog):
    cohort = simulate_cohort(100, 20)
    figure = tmp_path / "figures" / "01-y-accuracy.svg"
    figure.parent.mkdir()
    figure.write_text("edited")
    with pytest.raises(InputError, match=figure.name):
        ooc.cross_validate(cohort.open(), pheno=cohort.table, trait="y", model="prs", out=tmp_path)
    assert figure.read_text() == "edited"
    assert "pass the filters" not in caplog.text
