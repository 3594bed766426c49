from types import SimpleNamespace

from fl_crypt.system.progress import ProgressReporter, use_reporter
from strategies.server.progress import ProgressTracker

STAGE = SimpleNamespace(name="vit", epochs=2)


def test_tracker_extrapolates_work_of_long_stage():
    sampled_numbers = []
    totals = []

    def sample_clients(round_number):
        sampled_numbers.append(round_number)
        return [round_number % 2]

    reporter = ProgressReporter()
    reporter.start_task = lambda label, total: totals.append(total)
    with use_reporter(reporter):
        ProgressTracker(STAGE, [10, 30], range(1, 100_001), sample_clients)

    assert totals == [100_000 * 20 * STAGE.epochs]
    assert len(sampled_numbers) == 100
