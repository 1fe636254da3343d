"""Measure the startup time of the servers and of the CLI."""

import tempfile

from bench.gatelatch_server import BenchmarkInstance
from bench.measurement import measure_median_seconds

RUN_COUNT = 5


def main():
    with tempfile.TemporaryDirectory() as directory, BenchmarkInstance(directory) as instance:
        instance.create_user()
        instance.stop()
        serve_seconds = measure_median_seconds(instance.start, RUN_COUNT, teardown=instance.stop)
        help_seconds = measure_median_seconds(
            lambda: instance.run_subprocess("--help").check_returncode(), RUN_COUNT
        )
    print("| Startup | Seconds |\n|---|--:|")
    print(f"| `serve`, until ready | {serve_seconds:.2f} |\n| `--help` | {help_seconds:.2f} |")
