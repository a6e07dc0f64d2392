"""A killed job resumes from its checkpoints, and a changed input recomputes the results that depend on it."""

import contextlib
import io
import pickle
import random
import re
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xxhash

import ooc
from ooc.engine.checkpoints import encoding, storage
from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.checkpoints.storage import Checkpoint, enable_checkpoints, load_or_compute_result
from ooc.engine.events import register_progress_callback
from ooc.engine.memory.budget import MemoryBudget, Workload
from ooc.stats.relatedness import tiles
from tests.cohorts import simulate_cohort
from tests.engine.jobs import (
    ALL_MODEL_OPTIONS,
    MODEL_SETTINGS,
    TRAIT_OPTIONS,
    assert_same_results,
    copy_inputs,
    run_all_commands,
)
from tests.engine.processes import OOC_COMMAND, ManagedProcess, assert_same_predictions, run_process, wait_until

DURATION_PATTERN = r"[\d.]+ s$"  # in the log line of a finished stage

# Calls an API function, and sends itself SIGKILL when a pass of the given stage is more than half complete.
SELF_KILLING_SCRIPT = """
import os, signal, sys, time, ooc
from ooc.engine.events import register_progress_callback

stage_name, function_name, genotypes, *assignments = sys.argv[1:]

def kill_process(progress):
    if progress.stage == stage_name and progress.completed > progress.total / 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

with register_progress_callback(kill_process):
    getattr(ooc, function_name)(genotypes, threads=1, **dict(assignment.split("=") for assignment in assignments))
"""


@pytest.fixture(autouse=True)
def _info_log_level(caplog):
    caplog.set_level("INFO", "ooc")


def kill_during_stage(stage_name, function_name, genotypes, **options):
    """Run `ooc.<function_name>(genotypes, **options)` in a subprocess that is killed during `stage_name`."""
    arguments = [stage_name, function_name, genotypes, *(f"{key}={value}" for key, value in options.items())]
    run_process(sys.executable, "-c", SELF_KILLING_SCRIPT, *arguments, status=-signal.SIGKILL)


def find_stages(log_text, message_pattern):
    """Return the stage names in the lines "STAGE: MESSAGE" of `log_text` whose message matches `message_pattern`."""
    return set(re.findall(rf"^([^:\n]+): {message_pattern}", log_text, re.MULTILINE))


def wait_for_finished_stages(job, stage_count):
    wait_until(
        lambda: job.has_exited() or len(find_stages(job.output_text, DURATION_PATTERN)) >= stage_count, "a stage"
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_cv_resumes_after_kills_at_random_times(cv_command, expected_cv_output, tmp_path, seed):
    models = "prs,gblup,lasso,mixture"
    rng = random.Random(seed)
    command = [*cv_command(models, tmp_path / "out"), "--threads", "1", "--save-every", "0"]
    expected_directory = expected_cv_output(models)
    finished_stages = set()
    for _ in range(4):
        with ManagedProcess(*command) as job:
            wait_for_finished_stages(job, len(finished_stages) + rng.randint(1, 2))
            time.sleep(rng.uniform(0, 0.2))
            job.signal_group(signal.SIGKILL)
            assert job.popen.wait() in (0, -signal.SIGKILL), job.output_text
            finished_stages |= find_stages(job.output_text, DURATION_PATTERN)
    output = run_process(*command)
    assert_same_predictions(tmp_path / "out", expected_directory)
    assert "Reusing the conversion" in output
    assert {"Quality control", "LD pruning", "PCA"} <= finished_stages & find_stages(output, "reusing")

    rerun_output = run_process(*command)
    assert len(find_stages(rerun_output, "reusing")) >= 8, rerun_output
    assert "from an earlier run" not in rerun_output, rerun_output
    assert_same_predictions(tmp_path / "out", expected_directory)
    assert {path.suffix for path in (tmp_path / "out").glob(".ooc/*/*-checkpoints/*")} == {".result"}


@pytest.mark.slow
def test_convert_reuses_intact_stripes_after_a_kill(input_directory, tmp_path):
    bed = input_directory / "cohort.bed"
    store = tmp_path / "store"
    kill_during_stage("Converting", "convert", bed, out=store)
    assert not store.exists()
    first_chunk, second_chunk = sorted(tmp_path.glob("*/new/calls/c/*/0"))
    expected_mtime = first_chunk.stat().st_mtime_ns
    second_chunk.write_bytes(bytes(second_chunk.stat().st_size))  # zeros, as after a power failure
    assert "2 of 3 stripes left" in run_process(*OOC_COMMAND, "convert", bed, "--out", store)
    assert (store / "calls/c/0/0").stat().st_mtime_ns == expected_mtime
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    assert not (store / "unfinished").exists()
    assert ooc.info(store, verify=True).facts["digest"] == ooc.convert(bed, out=tmp_path / "other").facts["digest"]


@pytest.mark.slow
def test_convert_restarts_after_a_kill_if_the_files_changed(input_directory, tmp_path):
    for suffix in ("bed", "bim", "fam"):
        (tmp_path / f"c.{suffix}").write_bytes((input_directory / f"cohort.{suffix}").read_bytes())
    bed = tmp_path / "c.bed"
    kill_during_stage("Converting", "convert", bed, out=tmp_path / "store")
    bed.write_bytes(bed.read_bytes()[:3] + bed.read_bytes()[:2:-1])  # reverses the bytes after the header
    actual = ooc.convert(bed, out=tmp_path / "store").facts["digest"]
    assert actual == ooc.convert(bed, out=tmp_path / "fresh").facts["digest"]


@pytest.mark.slow
def test_gwas_resumes_from_the_middle_of_a_pass(input_directory, tmp_path, caplog):
    bed = input_directory / "cohort.bed"
    options = {"pheno": input_directory / "cohort.pheno.tsv", "trait": "disease", "pcs": 0, "save_every": 0}
    kill_during_stage("GWAS", "gwas", bed, out=tmp_path / "gwas", **options)
    actual = ooc.gwas(bed, out=tmp_path / "gwas", **options)["disease"]
    assert "GWAS: resuming from an earlier run" in caplog.text
    pd.testing.assert_frame_equal(actual, ooc.gwas(bed, out=tmp_path / "fresh", **options)["disease"])


@pytest.mark.slow
def test_cv_rejects_an_output_directory_that_another_run_has_locked(cv_command, long_cv_command, tmp_path):
    with ManagedProcess(*long_cv_command, "--model", "mixture", "--out", tmp_path / "out", "--threads", "1") as job:
        job.wait_for_output("Converting: ")
        job.signal_group(signal.SIGSTOP)
        assert "Another run of ooc is writing to" in run_process(*cv_command("prs", tmp_path / "out"), status=2)


def test_cv_recomputes_only_the_stages_that_depend_on_a_change(input_directory, tmp_path, caplog):
    table = pd.read_csv(input_directory / "cohort.pheno.tsv", sep="\t")
    genotypes = ooc.open(input_directory / "cohort.bed", cache=tmp_path).select(variants=slice(400))
    options = {"trait": "height", "model": "prs", "folds": table[["FID", "IID", "fold"]], "pcs": 2, "threads": 1}
    checked_stages = {"Quality control", "LD pruning", "PCA", "GWAS in each training set"}

    def find_reused_stages(pheno=table, **changes):
        ooc.cross_validate(genotypes, pheno=table, out=tmp_path / "out", save_every=0, **options)
        caplog.clear()
        actual = ooc.cross_validate(genotypes, pheno=pheno, out=tmp_path / "out", save_every=0, **options | changes)
        reused_stages = find_stages("\n".join(caplog.messages), "reusing")
        expected = ooc.cross_validate(genotypes, pheno=pheno, **options | changes)
        pd.testing.assert_frame_equal(actual.predictions, expected.predictions)
        assert actual.run["counts"] == expected.run["counts"]
        return reused_stages & checked_stages

    assert find_reused_stages(settings={"prs": {"thresholds": [0.3, 1]}}) == checked_stages
    changed_table = table.assign(height=table["height"].mask(table.index == 7, 9.0))
    assert find_reused_stages(changed_table) == {"Quality control", "LD pruning", "PCA"}
    assert find_reused_stages(r2=0.1) == {"Quality control"}


@pytest.mark.slow
def test_checkpoints_of_all_commands_are_reusable_and_private(input_directory, expected_results, tmp_path, caplog):
    copy_inputs(input_directory, tmp_path)
    for _ in range(2):
        assert_same_results(run_all_commands(tmp_path, save_every=0), expected_results)
    assert "Cannot save" not in caplog.text
    assert "is not used" not in caplog.text
    reused_stages = find_stages("\n".join(caplog.messages), "reusing")
    assert reused_stages >= {"Quality control", "PCA", "Kinship", "GWAS", "GBLUP", "mixture"}
    paths = [path for directory in tmp_path.rglob("*-checkpoints") for path in [directory, *directory.iterdir()]]
    assert paths
    assert not any(path.stat().st_mode & 0o077 for path in paths)


@pytest.mark.slow
def test_checkpoints_never_hide_a_changed_input_or_option(input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_inputs(input_directory, tmp_path))
    table = pd.read_csv(TRAIT_OPTIONS["pheno"], sep="\t")
    rng = np.random.default_rng(0)
    Path("variants.txt").write_text("".join(f"rs{index}\n" for index in [*range(400), 5000]))
    options = {"trait": "height", "folds": "cohort.folds.tsv", "pcs": 2, "extract": "variants.txt", "threads": 1}
    options |= TRAIT_OPTIONS | ALL_MODEL_OPTIONS | {"cache": "cache"}

    def replace_bytes(name, old, new):
        Path(name).write_bytes(Path(name).read_bytes().replace(old, new, 1))

    def change_genotypes():
        content = Path("cohort.bed").read_bytes()
        replace_bytes("cohort.bed", content[3:378], content[377:2:-1])

    def shuffle_column(column):
        table[column] = rng.permutation(table[column])
        table.assign(fold=table["fold"] % 3).to_csv(TRAIT_OPTIONS["pheno"], sep="\t", index=False)

    def update_settings(**settings_by_model):
        for model, settings in settings_by_model.items():
            options["settings"] = options["settings"] | {model: MODEL_SETTINGS.get(model, {}) | settings}

    def reassign_folds():
        folds = table[["FID", "IID"]].assign(fold=rng.permutation(len(table)) % 3)
        folds.to_csv("cohort.folds.tsv", sep="\t", index=False)

    changes = [
        reassign_folds,
        lambda: shuffle_column("age"),
        change_genotypes,
        lambda: replace_bytes("variants.txt", b"rs7\n", b"rs4000\n"),
        lambda: replace_bytes("weights.tsv", b"rs9\t", b"rs10\t"),
        reassign_folds,
        lambda: options.update(seed=5),
        lambda: options.update(r2=0.05),
        lambda: options.update(transform="rank"),
        lambda: update_settings(pedigree={"threshold": 0.1}, gblup={"h2": 0.3}, mixture={"components": 2}),
        lambda: update_settings(enet={"top": 50}, ridge={"top": 50}, clump={"r2": 0.5}),
        lambda: shuffle_column("height"),
    ]
    # Every run retains all of its checkpoints, as if it had failed at the very end.
    monkeypatch.setattr(storage, "_remove_path", lambda path: None)
    previous = pd.DataFrame()
    for apply_change in changes:
        apply_change()
        actual = ooc.cross_validate("cohort.bed", out="out", save_every=0, **options).predictions
        pd.testing.assert_frame_equal(actual, ooc.cross_validate("cohort.bed", **options).predictions)
        assert not actual.equals(previous)
        previous = actual


@pytest.mark.parametrize("trait", ["y", "disease"])
def test_conversion_inside_a_resumable_stage_is_not_checkpointed(tmp_path, trait):
    options = {"pheno": simulate_cohort(60, 40).table, "trait": trait, "pcs": 0, "save_every": 0, "threads": 1}
    for seed in (0, 1):
        cohort = simulate_cohort(60, 40, seed)
        actual = ooc.gwas(cohort.write_bed(tmp_path / "c"), out=tmp_path / "gwas", **options)[trait]
        pd.testing.assert_series_equal(actual["beta"], ooc.gwas(cohort.open(), **options)[trait]["beta"])


def run_grm(genotypes, interrupted_pass=None, **options):
    """Return the number of pairs that `ooc.grm` computed, and its result, or None if it had an `interrupted_pass`."""
    pair_counts = {}  # by pass number

    def record_progress(progress):
        if progress.stage == "Relationship matrix":
            if progress.pass_number == interrupted_pass:
                raise KeyboardInterrupt
            pair_counts[progress.pass_number] = progress.total

    result = None
    expectation = pytest.raises(KeyboardInterrupt) if interrupted_pass else contextlib.nullcontext()
    with register_progress_callback(record_progress), expectation:
        result = ooc.grm(genotypes, **{"qc": False, "threads": 1, "save_every": 0} | options)
    return sum(pair_counts.values()), result


def read_output_files(directory):
    """Return the content of each file under `directory` and outside .ooc, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file() and ".ooc" not in path.parts]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("output_format", "change"),
    [("gcta", "none"), ("zarr", "none"), ("gcta", "tile size"), ("gcta", "truncated file"), ("zarr", "variants")],
)
def test_grm_resumes_after_its_finished_rows(tmp_path, monkeypatch, caplog, output_format, change):
    monkeypatch.setattr(tiles, "_MAX_COLUMNS", 128)
    cohort = simulate_cohort(900, 64)
    cohort.copies[:32, [5, 600]] = cohort.copies[32:, [200, 610]] = np.nan  # four pairs have no call in common
    genotypes = cohort.open()
    resumed_directory = tmp_path / "resumed"
    run_grm(genotypes, interrupted_pass=3, out=resumed_directory / "k", format=output_format)
    assert [path.name for path in resumed_directory.iterdir()] == [".ooc"]
    if change == "tile size":
        monkeypatch.setattr(tiles, "_MIN_ROWS", 256)
    elif change == "truncated file":
        next(resumed_directory.rglob(".grm.bin")).write_bytes(b"1234")
    elif change == "variants":
        genotypes = genotypes.select(variants=slice(1, None))

    resumed_pair_count, actual = run_grm(genotypes, out=resumed_directory / "k", format=output_format)
    total_pair_count, expected = run_grm(genotypes, out=tmp_path / "fresh/k", format=output_format)
    if change in ("none", "tile size"):
        assert resumed_pair_count < 0.8 * total_pair_count
    else:
        assert resumed_pair_count == total_pair_count
    assert actual.mean_diagonal == expected.mean_diagonal
    assert caplog.text.count("4 pairs have no variant called in both") == 2
    actual_files = read_output_files(resumed_directory)
    assert len(actual_files) >= 3
    assert actual_files == read_output_files(tmp_path / "fresh")
    assert not list(resumed_directory.rglob("*.partial"))


def test_grm_needs_disk_space_only_for_its_unfinished_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_COLUMNS", 128)
    genotypes = simulate_cohort(900, 64).open()
    run_grm(genotypes, interrupted_pass=3, out=tmp_path / "k")
    usage = shutil.disk_usage(tmp_path)._replace(free=4 * 900 * 901 - 10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    _, result = run_grm(genotypes, out=tmp_path / "k")
    assert result.n_variants == 64


def test_load_or_compute_result_does_not_save_a_cheap_result(tmp_path):
    with enable_checkpoints(tmp_path / "checkpoints"):
        load_or_compute_result("quick", 1, lambda: np.ones(10))
        assert not Checkpoint("solver").is_due
    assert not list(tmp_path.iterdir())


def test_enable_checkpoints_retains_only_the_results_in_use(tmp_path):
    def list_computed_numbers(numbers):
        computed_numbers = []

        def compute_square(number):
            computed_numbers.append(number)
            return number**2

        with enable_checkpoints(tmp_path / "checkpoints", 0):
            Checkpoint("solver").save_state(1)
            actual = [load_or_compute_result("square", number, partial(compute_square, number)) for number in numbers]
        assert actual == [number**2 for number in numbers]
        assert len(list((tmp_path / "checkpoints").iterdir())) == len(numbers)
        return computed_numbers

    assert list_computed_numbers([1, 2, 3]) == [1, 2, 3]
    assert list_computed_numbers([3, 4]) == [4]


def serialize_array(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def serialize_instance(type_name):
    """Return the encoding of an instance of `type_name`, "module:name", without attributes."""
    return serialize_array(np.frombuffer(f'[["{type_name}", []], ["list", [[0]]]]'.encode(), np.uint8))


UNSUPPORTED_CONTENTS = {
    "a pickle": pickle.dumps((5, [])),
    "an array of pickles": serialize_array(np.array([{}])),
    "another package's class": serialize_instance("logging:Filter"),
    "a function": serialize_instance("ooc.engine.checkpoints.digests:compute_digest"),
}


@pytest.mark.parametrize("corruption", ["flipped bit", "empty", *UNSUPPORTED_CONTENTS])
def test_load_or_compute_result_recomputes_an_invalid_checkpoint(tmp_path, caplog, corruption):
    with enable_checkpoints(tmp_path, 0):
        load_or_compute_result("sum", 1, lambda: 555)
        (path,) = tmp_path.iterdir()
        contents = {name: content + xxhash.xxh3_128_digest(content) for name, content in UNSUPPORTED_CONTENTS.items()}
        contents |= {"flipped bit": path.read_bytes().replace(b"555", b"554"), "empty": b""}
        path.write_bytes(contents[corruption])
        assert load_or_compute_result("sum", 1, lambda: 6) == 6
    assert "is not used" in caplog.text


def test_encoded_value_round_trips():
    array = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(2, 3))
    simple_values = [None, True, 2**70, float("inf"), 0.1, "\udc80é", b"\0", {(1, "a"): {2}}]
    simple_values += [slice(1, None), np.float32(0.1)]
    records = (Workload(1, 2, 3, 4), MemoryBudget(10**9, 2))
    expected = (simple_values, *records, array, array, array[:, ::2], np.empty((0, 2), bool))
    file = io.BytesIO()
    encoding.EncodedValue(expected).dump(file)
    actual = encoding.load_value(io.BytesIO(file.getvalue()))
    assert repr(actual) == repr(expected)
    assert actual[3] is actual[4]
    assert actual[3].flags.f_contiguous
    assert actual[3].flags.writeable


def test_compute_digest_distinguishes_similar_values():
    values = [1, 1.0, "1", (1,), [1], np.ones(1), np.ones(1, np.float32), np.ones((1, 1)), {1: 1}, ((), 1), None]
    assert len({compute_digest(value) for value in values}) == len(values)
    assert compute_digest(np.arange(6)[::2]) == compute_digest(np.array([0, 2, 4]))
    with pytest.raises(TypeError, match="no digest"):
        compute_digest(lambda: 1)
