"""ooc's use of the internals of distributed's workers."""

from distributed import Client, Event, get_worker

from ooc.engine.cluster.worker import create_cancellation_check
from tests.engine.processes import wait_until


def wait_for_cancellation():
    is_cancelled = create_cancellation_check(get_worker())
    assert not is_cancelled()
    Event("started").set()
    wait_until(is_cancelled, "the cancellation", 30)
    Event("cancelled").set()


def test_cancellation_check_detects_a_cancelled_future():
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        future = client.submit(wait_for_cancellation)
        assert Event("started").wait(30)
        future.cancel()
        assert Event("cancelled").wait(30)
