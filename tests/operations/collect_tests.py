"""Collects test files without running them, and writes `{test ID: whether it can be skipped}` as JSON.

Usage: python collect_tests.py OUTPUT_PATH TEST_PATH…
"""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest


def is_skippable(item):
    """A condition counts even if it is false here, since it may be true on another machine."""
    has_marker = any(item.get_closest_marker(name) for name in ("skip", "skipif", "xfail"))
    return has_marker or bool(re.search(r"\b(skip|importorskip|xfail)\(", inspect.getsource(item.function)))


class CollectionReporter:
    def __init__(self, output_path):
        self.output_path = output_path

    def pytest_collection_finish(self, session):
        skippable_by_id = {}
        for item in session.items:  # A test is skippable if any of its parametrized cases is.
            test_id = f"{item.path}::{item.originalname}"
            skippable_by_id[test_id] = skippable_by_id.get(test_id) or is_skippable(item)
        self.output_path.write_text(json.dumps(skippable_by_id))


if __name__ == "__main__":
    arguments = ["--collect-only", "-qq", "-p", "no:cacheprovider", *sys.argv[2:]]
    sys.exit(pytest.main(arguments, plugins=[CollectionReporter(Path(sys.argv[1]))]))
