"""How memory and time grow with clients, rounds and sweep jobs, in-process on the default data.

python scripts/benchmarks/scaling.py [vit_base] [rounds] [sweep] [clients]
"""

from harness import create_parser, measure_run

from fl_crypt.reporting.console import print_table

SMALL_JOB_OVERRIDES = ["data.train_size=32", "data.test_size=16", "federation.clients=2"]
# Fragments of the log lines that mark the phases of a run.
START_MARKER = "Starting in"
ROUND_MARKER = "vit round"
ENCRYPTION_MARKER = "Encrypting"


def benchmark_vit_base() -> None:
    """Print the peak memory at 224 px. Each client trains two full batches, and gets a key."""
    rows = []
    for client_count in (2, 20):
        measurement, _ = measure_run(
            "model=vit_base",
            "model.image_size=224",
            f"federation.clients={client_count}",
            "federation.rounds=1",
            f"data.train_size={16 * client_count}",
            f"data.test_size={client_count}",
        )
        rows.append([client_count, f"{measurement.peak_gb:.2f}"])
    print_table(["ViT-B clients", "peak GB"], rows)


def benchmark_rounds() -> None:
    measurement, _ = measure_run(*SMALL_JOB_OVERRIDES, "federation.rounds=50")
    lines = measurement.find_log_lines(ROUND_MARKER)
    rows = [[count, f"{lines[count - 1].resident_gb:.3f}"] for count in (2, 10, 25, 50)]
    print_table(["rounds", "resident GB"], rows)


def benchmark_sweep() -> None:
    measurement, _ = measure_run(
        "-m", "seed=range(20)", *SMALL_JOB_OVERRIDES, "federation.rounds=1"
    )
    lines = measurement.find_log_lines(ENCRYPTION_MARKER)
    rows = []
    for job_count in (1, 2, 5, 10, 20):
        line = lines[job_count - 1]
        rows.append([job_count, f"{line.resident_gb:.3f}", f"{line.seconds:.0f}"])
    print_table(["jobs", "resident GB", "elapsed seconds"], rows)


def benchmark_clients() -> None:
    """Print the cost of two rounds of 10 sampled clients. All are evaluated, and get a key."""
    rows = []
    for client_count in (100, 1000):
        measurement, _ = measure_run(
            f"federation.clients={client_count}",
            f"federation.fraction={10 / client_count}",
            "federation.rounds=2",
            f"data.train_size={client_count}",
            f"data.test_size={client_count // 4}",
        )
        (start,) = measurement.find_log_lines(START_MARKER)
        (encryption,) = measurement.find_log_lines(ENCRYPTION_MARKER)
        rows.append(
            [
                client_count,
                f"{encryption.seconds - start.seconds:.0f}",
                f"{measurement.seconds - encryption.seconds:.0f}",
                f"{measurement.seconds:.0f}",
                f"{measurement.peak_gb:.2f}",
            ]
        )
    print_table(["clients", "rounds, s", "keys, s", "total, s", "peak GB"], rows)


BENCHMARKS = {
    "vit_base": benchmark_vit_base,
    "rounds": benchmark_rounds,
    "sweep": benchmark_sweep,
    "clients": benchmark_clients,
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help="the benchmarks to run")
    names = parser.parse_args().names
    for name in names:
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
