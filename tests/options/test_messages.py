"""The rewriting of flags in messages, for each command and for Python callers."""

import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.options import commands
from ooc.options.messages import drop_unavailable_advice, rewrite_flags_as_keywords
from tests.cohorts import simulate_cohort


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Lower the limit with --min-matched.", "Lower the limit with min_matched=."),
        ("--no-qc goes ahead; --relatives checks.", "qc=False goes ahead; relatives=True checks."),
        ("Pass --pcs 0, or --pcs N.", "Pass pcs=0, or pcs=N."),
        ("Pass --trait-type binary if so.", 'Pass trait_type="binary" if so.'),
        ("Try --model prs,stack or --folds family.", 'Try model="prs,stack" or folds="family".'),
        ("Pass --categorical batch.", 'Pass categorical="batch".'),
        ("Fit one --trait at a time.", "Fit one trait= at a time."),
        ("Give --set grs.variants=FILE.", 'Give settings={"grs": {"variants": FILE}}.'),
        ("Use `plink2 --maf 0.1` on 'a --maf b'.", "Use `plink2 --maf 0.1` on 'a --maf b'."),
        ("/data/--maf and x--maf and --maf.tsv", "/data/--maf and x--maf and --maf.tsv"),
        ("run --maf 1.tsv is empty. Raise --maf.", "run --maf 1.tsv is empty. Raise maf=."),
    ],
)
def test_rewrite_flags_as_keywords(message, expected):
    assert rewrite_flags_as_keywords(message, commands.CvOptions, ["run --maf 1.tsv"]) == expected


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Few match. Check the build, or lower --min-matched.", "Few match. Check the build."),
        ("Few match. Pass --match-by id. Raise --maf.", "Few match. Raise --maf."),
        ("Few match. Use `ooc score --weights`.", "Few match. Use `ooc score --weights`."),
    ],
)
def test_drop_unavailable_advice(message, expected):
    assert drop_unavailable_advice(message, commands.PcaOptions, ()) == expected


def test_errors_name_keywords_in_python_and_flags_on_the_command_line(tmp_path, capsys):
    bed = simulate_cohort(40, 50).write_bed(tmp_path / "a --trait b")
    pheno = bed.replace(".bed", ".pheno.tsv")
    with pytest.raises(ooc.InputError) as error:
        ooc.gwas(bed, pheno=pheno, cache=tmp_path)
    assert f"Choose traits with trait=. {pheno} has" in str(error.value)
    assert run_cli(["gwas", bed, "--pheno", pheno, "--out", str(tmp_path / "out")]) == 2
    assert f"Choose traits with --trait. {pheno} has" in capsys.readouterr().err


def test_invalid_values_name_the_keyword_or_the_flag(capsys):
    with pytest.raises(ooc.InputError, match="min_matched = 2: expected"):
        ooc.score("unused", min_matched=2)
    assert run_cli(["score", "unused", "--min-matched", "2", "--out", "unused"]) == 2
    assert "--min-matched '2': expected" in capsys.readouterr().err
