"""Overwrite protection, permissions and reruns of output files."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import ooc
from ooc.cli.main import run_cli
from ooc.errors import OocError
from ooc.genotypes import opening
from ooc.genotypes.store.checksummed_store import ChecksummedStore
from ooc.run_record import get_logger
from tests.cohorts import simulate_cohort

TRAINING_ARGUMENTS = "c.bed --pheno c.pheno.tsv --trait y --model prs --pcs 0"


@pytest.fixture(autouse=True)
def dense(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    earlier_umask = os.umask(0o022)
    dense = simulate_cohort(120, 100, h2=0.9)
    dense.write_bed("c")
    dense.variants[["id", "alt"]].set_axis(["ID", "A1"], axis=1).assign(BETA=0.1).to_csv("w.tsv", sep="\t", index=False)
    yield dense
    os.umask(earlier_umask)


def run_command(command):
    return run_cli(command.split())


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and ".ooc" not in str(path)}


@pytest.mark.parametrize(
    ("first_command", "second_command", "expected"),
    [
        ("qc c.bed --out x", "score c.bed --weights w.tsv --out x", "result of `ooc qc`"),
        (f"fit {TRAINING_ARGUMENTS} --out m", "predict m c.bed --out m", "is an input"),
        ("prune c.bed --out x", "prune c.bed --extract ./x.prune.in --r2 0.01 --out x", "is an input"),
        ("kinship c.bed --out x", "kinship c.bed --keep x.unrelated.id --out x", "is an input"),
        ("convert c.bed --out store", "convert store --maf 0.3 --out store", "is an input"),
        (
            f"cv {TRAINING_ARGUMENTS} --out x",
            f"cv {TRAINING_ARGUMENTS} --keep x/predictions.tsv --out x",
            "is an input",
        ),
    ],
)
def test_out_never_replaces_an_input_or_another_commands_result(capsys, first_command, second_command, expected):
    assert run_command(first_command) == 0
    files = read_tree()
    assert run_command(second_command) == 2
    assert expected in capsys.readouterr().err
    assert read_tree() == files


@pytest.mark.parametrize("content", ["", "[]", '{"a": 1}', "\0\0", None])
def test_rerun_survives_a_damaged_or_deleted_manifest(content):
    assert run_command("qc c.bed --out x") == 0
    first_result = Path("x.variants.tsv").read_text()
    if content is None:
        shutil.rmtree(".ooc")
    else:
        Path(".ooc/prefix-x/written.json").write_text(content)
    assert run_command("score c.bed --weights w.tsv --out x") == 2
    assert run_command("qc c.bed --maf 0.3 --out x") == 0
    assert Path("x.variants.tsv").read_text() != first_result


def test_rerun_replaces_files_listed_by_signature_alone():
    assert run_command("qc c.bed --out x") == 0
    manifest = Path(".ooc/prefix-x/written.json")
    manifest.write_text(
        json.dumps({name: [versions[0][0]] for name, versions in json.loads(manifest.read_text()).items()})
    )
    assert run_command("score c.bed --weights w.tsv --out x") == 2
    assert run_command("qc c.bed --maf 0.3 --out x") == 0


def convert_through_cache():
    return ooc.info("c.bed").genotypes


@pytest.mark.parametrize(
    "purge", [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"[]")]
)
def test_rerun_survives_the_purge_of_any_cached_file(purge):
    expected = ooc.qc(convert_through_cache()).variants
    for path in [path for path in Path(".ooc-cache").rglob("*") if path.is_file()][::2]:
        purge(path)
        assert ooc.qc(convert_through_cache()).variants.equals(expected), path
    for pattern in ["*/store.zarr/zarr.json", "*/store.zarr/calls/c/0/0", "*/warnings.json"]:
        purge(next(Path(".ooc-cache").glob(pattern)))
        assert ooc.qc(convert_through_cache()).variants.equals(expected), pattern


def test_reused_conversion_repeats_the_warnings_about_its_file(monkeypatch, capsys):
    open_files = opening.open_genotype_files

    def open_with_warning(*arguments):
        get_logger("ooc.formats.genotypes.bed").warning("c.bed has a flaw")
        return open_files(*arguments)

    monkeypatch.setattr(opening, "open_genotype_files", open_with_warning)
    for _ in range(2):
        assert run_command("prune c.bed --out x") == 0
        messages = capsys.readouterr().err
        assert messages.count("Warning: c.bed has a flaw") == 1
    assert "Reusing the conversion" in messages


def test_reused_conversion_repeats_the_warning_about_replicates(capsys):
    rows = [f"{index // 2}\t{index % 2}" for index in range(120)]
    Path("c.fam").write_text("\n".join(["#IID\tSID", *rows]) + "\n")
    for _ in range(2):
        assert run_command("prune c.bed --out x") == 0
        messages = " ".join(capsys.readouterr().err.split())
        assert messages.count("differ in SID") == 1
    assert "Reusing the conversion" in messages


@pytest.mark.parametrize(("private_input", "mode"), [("c.bed", 0o600), ("c.pheno.tsv", 0o640), ("c.fam", 0o644)])
def test_outputs_are_no_more_permissive_than_inputs(private_input, mode):
    Path(private_input).chmod(mode)
    assert run_command(f"fit {TRAINING_ARGUMENTS} --out m") == 0
    assert run_command("predict m c.bed --out p.tsv") == 0
    assert run_command(f"cv {TRAINING_ARGUMENTS} --out results") == 0
    assert {get_mode(path) for path in ["m", "p.tsv", "results/predictions.tsv", "results/report.html"]} == {mode}


def test_outputs_of_opened_genotypes_follow_their_files():
    Path("c.bed").chmod(0o600)
    ooc.qc(ooc.open("c.bed"), out="x")
    assert get_mode("x.samples.tsv") == 0o600


def test_outputs_of_files_in_a_private_directory_are_private(dense):
    Path("private").mkdir(mode=0o700)
    dense.write_bed("private/c")
    assert run_command("qc private/c.bed --out x") == 0
    assert get_mode("x.samples.tsv") == 0o600


def test_store_is_no_more_permissive_than_its_source():
    assert run_command("convert c.bed --maf 0.1 --out store") == 0
    assert get_mode("store") == 0o755
    Path("c.bed").chmod(0o600)
    assert run_command("convert c.bed --maf 0.1 --out store") == 0
    assert {get_mode(path) for path in [Path("store"), *Path("store").rglob("*")]} == {0o600, 0o700}
    assert run_command("qc store --out x") == 0
    assert get_mode("x.samples.tsv") == 0o600


@pytest.mark.parametrize(("input_mode", "user_mode"), [(0o644, 0o600), (0o600, 0o640)])
def test_rerun_keeps_the_users_chmod(input_mode, user_mode):
    Path("c.bed").chmod(input_mode)
    directory_mode = user_mode | (user_mode & 0o444) >> 2
    for run_index in range(3):
        assert run_command("qc c.bed --out x") == run_command("convert c.bed --out store") == 0
        if run_index == 0:
            Path("x.samples.tsv").chmod(user_mode)
            Path("store").chmod(directory_mode)
    assert get_mode("x.samples.tsv") == user_mode
    assert get_mode("x.variants.tsv") == input_mode
    assert get_mode("store") == directory_mode


def test_rerun_restricts_outputs_when_an_input_became_private():
    assert run_command("qc c.bed --out x") == 0
    Path("c.bed").chmod(0o600)
    assert run_command("qc c.bed --out x") == 0
    assert get_mode("x.samples.tsv") == 0o600


def test_convert_succeeds_without_permission_to_delete(monkeypatch):
    def deny_delete(store, key):
        if store.has_key(key):
            raise OocError("Access Denied")

    monkeypatch.setattr(ChecksummedStore, "remove_key", deny_delete)
    url = f"memory://{Path.cwd().name}/store"
    assert run_command(f"convert c.bed --out {url}") == 0
    assert run_command(f"info {url} --verify") == 0
