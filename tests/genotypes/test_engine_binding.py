"""Test that genotypes carry the engine of their job, and only while the job runs."""

import contextvars
import pickle

import numpy as np

from ooc.engine.binding import EngineBinding
from ooc.engine.checkpoints.digests import compute_digest
from ooc.engine.session import get_job_binding, open_session, use_engine
from ooc.options.groups import JobOptions
from ooc.options.resources import ResourceOptions
from ooc.pipeline.job_context import open_job_context
from tests.cohorts import simulate_cohort


def get_engine(genotypes):
    with genotypes.use_engine() as engine:
        return engine


def test_genotypes_views_keep_the_job_engine_without_an_ambient_session():
    source = simulate_cohort(30, 40).open()
    with open_job_context(source, JobOptions(threads=3)) as context, use_engine() as job_engine:
        view = context.genotypes.select(slice(10), slice(20)).standardised(np.full(20, 0.3))
        empty_context = contextvars.Context()
        assert empty_context.run(get_engine, view) is job_engine
        assert empty_context.run(get_engine, view.get_source_view()) is job_engine
        assert empty_context.run(view.get_memory_budget) is job_engine.budget
        assert empty_context.run(get_engine, source) is not job_engine
        assert get_engine(source) is job_engine


def test_genotypes_use_the_ambient_engine_after_their_job_ends():
    with open_job_context(simulate_cohort(30, 40).open(), JobOptions(threads=3)) as context:
        view = context.genotypes.select(slice(10))
    with use_engine() as default_engine:
        assert get_engine(view) is default_engine
    with open_session(ResourceOptions(threads=1)) as later_engine:
        assert get_engine(view) is later_engine


def test_open_job_context_rebinds_a_copy_for_a_nested_job():
    with open_job_context(simulate_cohort(30, 40).open(), JobOptions(threads=3)) as outer:
        with open_job_context(outer.genotypes, JobOptions(threads=1)) as inner:
            assert inner.genotypes.get_memory_budget().thread_count == 1
        assert outer.genotypes.get_memory_budget().thread_count == 3


def test_engine_binding_omits_the_engine_from_pickles_and_digests():
    with open_session() as engine:
        binding = get_job_binding()
        assert binding.engine is engine
        assert pickle.dumps(binding) == pickle.dumps(EngineBinding())
        assert compute_digest(binding) == compute_digest(EngineBinding())
