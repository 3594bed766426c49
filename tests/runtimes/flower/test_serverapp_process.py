import threading

from flwr.server.superlink.fleet.vce import vce_api

from fl_crypt.runtimes.flower.serverapp_process import remove_simulation_thread_limit


def test_simulation_engine_runs_more_than_32_workers_concurrently(monkeypatch):
    """Run Flower's engine with fake workers, which only wait for each other."""
    barrier = threading.Barrier(40)
    stop_event = threading.Event()

    class FakeBackend:
        num_workers = barrier.parties
        build = terminate = state = staticmethod(lambda *_: None)

    def wait_for_all_workers(*_):
        try:
            barrier.wait(timeout=20)
        finally:
            stop_event.set()

    monkeypatch.setattr(vce_api, "worker", wait_for_all_workers)
    monkeypatch.setattr(vce_api, "ThreadPoolExecutor", vce_api.ThreadPoolExecutor)  # to restore it

    remove_simulation_thread_limit()
    vce_api.run_api(None, FakeBackend, {}, FakeBackend, {}, stop_event, None)

    assert not barrier.broken
