"""The run record is independent of the logging configuration and of other jobs."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import ooc
from ooc.run_record import RunRecord, add_counts, get_logger, record_run
from tests.cohorts import simulate_cohort


def cross_validate(cohort, **options):
    return ooc.cross_validate(cohort.open(), pheno=cohort.table, trait="y", model="prs", pcs=0, folds=3, **options)


def test_run_files_do_not_depend_on_the_logging_configuration(tmp_path):
    cohort = simulate_cohort(80, 100)
    expected = cross_validate(cohort).run["counts"]
    logging.disable(logging.CRITICAL)
    try:
        cross_validate(cohort, out=tmp_path)
    finally:
        logging.disable(logging.NOTSET)
    assert expected["samples_after_qc"] == 80
    assert json.loads((tmp_path / "run.json").read_text())["counts"] == expected
    assert "pass the filters" in (tmp_path / "run.log").read_text()


def test_record_run_separates_concurrent_threads():
    barrier = threading.Barrier(2)

    def run_job(job_index):
        with record_run() as record:
            barrier.wait()
            add_counts({"samples": job_index})
            get_logger("ooc.test").warning("job %d", job_index)
            barrier.wait()
        return record.counts, record.warnings

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_job, [0, 1])) == [({"samples": 0}, ["job 0"]), ({"samples": 1}, ["job 1"])]


def test_record_run_forwards_messages_but_not_private_counts():
    with record_run() as outer_record, record_run(RunRecord(forwards_counts=False)) as inner_record:
        add_counts({"samples": 3})
        get_logger("ooc.test").warning("50% missing")
    assert (inner_record.counts, outer_record.counts) == ({"samples": 3}, {})
    assert outer_record.warnings == ["50% missing"]


def test_run_keeps_a_separate_record_for_each_experiment(tmp_path):
    cohort = simulate_cohort(80, 100)
    study = {
        "genotypes": cohort.open(),
        "pheno": cohort.table,
        "trait": "y",
        "pcs": 0,
        "folds": 3,
        "experiments": {"first": {"model": "prs"}, "second": {"model": "gblup"}},
    }
    experiments = ooc.run(study).experiments
    assert "LD pruning" in experiments["first"].run["timings"]
    assert "LD pruning" not in experiments["second"].run["timings"]
