"""Measure the load time and listing size of OpenAPI documents, for Gatelatch and fastmcp.

    python -m bench.openapi_documents [--rounds N] [--json] DOCUMENT...

Both serve the same operations: all that Gatelatch supports, with writes on and search off. A time is the CPU
seconds from the file's bytes to the first `tools/list` result in a new process, excluding imports, and is the
minimum of `--rounds` runs. fastmcp takes a parsed document, so its time is also shown without parsing, for
which it uses libyaml. No request is sent.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from bench.peer_servers import PEER_PYTHON, SOURCE_DIRECTORY, install_peers

LOADER_COMMANDS = {
    "gatelatch": [sys.executable, "-m", "bench.openapi_loader"],
    "fastmcp": [PEER_PYTHON, SOURCE_DIRECTORY / "fastmcp_openapi_loader.py"],
}


def measure_loader(loader, document_path, round_count, routes=()):
    """Return the fastest run's measurements, or None if `loader` cannot load the document."""
    command, runs = [*LOADER_COMMANDS[loader], document_path], []
    for _ in range(round_count):
        result = subprocess.run(
            command, input=json.dumps(routes), capture_output=True, text=True, timeout=600
        )
        if result.returncode:
            error_line = result.stderr.strip().splitlines()[-1]
            print(f"{loader}, {document_path.name}: {error_line[:120]}", file=sys.stderr)
            return None
        runs.append(json.loads(result.stdout))
    return min(runs, key=lambda run: run["seconds"])


def compare_loaders(document_path, round_count):
    if not (gatelatch := measure_loader("gatelatch", document_path, round_count)):
        sys.exit(f"Gatelatch cannot load {document_path}.")
    routes = gatelatch.pop("routes")
    return {
        "document": document_path.name,
        "gatelatch": gatelatch | {"tools": len(routes)},
        "fastmcp": measure_loader("fastmcp", document_path, round_count, routes),
    }


def format_row(row):
    gatelatch, fastmcp = row["gatelatch"], row["fastmcp"]
    cells = [
        row["document"],
        f"{gatelatch['tools']} of {gatelatch['operations']}",
        f"{gatelatch['seconds']:.2f}",
        f"{fastmcp['seconds']:.2f}" if fastmcp else "fails",
        f"{fastmcp['seconds'] - fastmcp['parse_seconds']:.2f}" if fastmcp else "fails",
        f"{gatelatch['bytes'] / 1000:.0f}",
        f"{fastmcp['bytes'] / 1000:.0f}" if fastmcp else "fails",
    ]
    return f"| {' | '.join(cells)} |"


def format_table(rows):
    lines = [
        "| Document | Tools | Seconds | fastmcp | fastmcp without parsing | Listing kB | fastmcp |",
        "|---|--:|--:|--:|--:|--:|--:|",
        *map(format_row, rows),
    ]
    if comparable_rows := [row for row in rows if row["fastmcp"]]:
        total_bytes = {
            loader: sum(row[loader]["bytes"] for row in comparable_rows) for loader in LOADER_COMMANDS
        }
        lines.append(
            f"\nOver the {len(comparable_rows)} documents that both load, Gatelatch's listings are "
            f"{total_bytes['gatelatch'] / total_bytes['fastmcp']:.0%} of the size of fastmcp's."
        )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("documents", nargs="+", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    install_peers()
    rows = [compare_loaders(path.resolve(), options.rounds) for path in options.documents]
    print(json.dumps(rows) if options.json else format_table(rows))


if __name__ == "__main__":
    main()
