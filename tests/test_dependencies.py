"""pyproject.toml declares what the source imports, and `make` selects a supported interpreter."""

import ast
import platform
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGE_DIRECTORIES = [
    ROOT / path for path in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]


def find_imported_modules():
    for path in (path for directory in PACKAGE_DIRECTORIES for path in directory.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def find_third_party_imports():
    own_packages = {directory.name for directory in PACKAGE_DIRECTORIES}
    excluded = own_packages | sys.stdlib_module_names
    return {module for module in find_imported_modules() if module.partition(".")[0] not in excluded}


def test_every_imported_package_is_declared():
    declared = {canonicalize_name(Requirement(line).name) for line in PYPROJECT["project"]["dependencies"]}
    distributions = packages_distributions()
    packages = {module.partition(".")[0] for module in find_third_party_imports()}
    assert "flask" in packages
    assert {
        name for name in packages if declared.isdisjoint(map(canonicalize_name, distributions[name]))
    } == set()


def test_no_private_name_is_imported_from_a_dependency():
    assert {module for module in find_third_party_imports() if "._" in module} == set()


def run_create_venv(tmp_path, *interpreter_names):
    """Put an unsupported `python3` on PATH, and this interpreter under `interpreter_names`."""
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    for name in interpreter_names:
        (tmp_path / name).symlink_to(Path(sys.executable).resolve())
    command = [ROOT / "scripts/create_venv.sh"]
    return subprocess.run(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)


def test_virtual_environment_falls_back_to_python_3_15_on_path(tmp_path):
    assert run_create_venv(tmp_path, "python3.15").returncode == 0
    version = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert version.split()[1] == platform.python_version()


def test_missing_interpreter_error_says_what_to_install(tmp_path):
    result = run_create_venv(tmp_path)
    assert result.returncode == 1 and "needs Python 3.15" in result.stderr
    assert not (tmp_path / ".venv").exists()
