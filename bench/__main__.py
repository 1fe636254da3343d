"""Run the benchmarks named on the command line. The default is every comparison, then the startup times."""

import os
import sys

from bench import report, startup
from bench.comparisons import COMPARISONS
from bench.peer_servers import CACHE_DIRECTORY, install_peers

BENCHMARK_NAMES = [*COMPARISONS, "start"]


def run_comparisons(comparisons):
    install_peers()
    print(report.TABLE_HEADER, flush=True)
    groups = []
    for comparison in comparisons:
        for results in comparison():
            print(report.format_rows(results), flush=True)
            groups.append(results)
    chart_path = CACHE_DIRECTORY / "chart.svg"
    chart_path.write_text(report.render_chart(groups))
    print(f"\nWrote the chart to {os.path.relpath(chart_path)}.\n")


def main():
    names = sys.argv[1:] or BENCHMARK_NAMES
    if unknown_names := set(names) - set(BENCHMARK_NAMES):
        sys.exit(f"There is no benchmark {min(unknown_names)}. Choose from: {', '.join(BENCHMARK_NAMES)}.")
    if comparisons := [COMPARISONS[name] for name in names if name in COMPARISONS]:
        run_comparisons(comparisons)
    if "start" in names:
        startup.main()


if __name__ == "__main__":
    main()
