"""Starts instances that serve this directory's servers."""

import os
from pathlib import Path

from support.instance import Instance
from support.workers import WORKER_COUNT


def create_instance(directory, resources, worker_count=WORKER_COUNT):
    """`resources` maps each name to its settings. The rate limits are too high to affect a test."""
    python_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return Instance(
        directory,
        {"PYTHONPATH": python_path},
        resources={name: config | {"all_workspaces": True} for name, config in resources.items()},
        resource={"workers": worker_count},
        limits={"burst": 10_000, "refusal_burst": 10_000},
    )
