"""The documentation agrees with the settings, the tests and its own headings."""

import json
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

ROOT = Path(__file__).parents[2]
MARKDOWN_PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SAMPLE_TEST_SOURCE = """
import pytest

def test_active():
    def test_nested(): pass

@pytest.mark.skipif(False, reason="")
def test_conditional(): pass

@pytest.mark.parametrize("value", [1, pytest.param(2, marks=pytest.mark.skip)])
def test_skipped_case(value): pass

def test_runtime_skip(): pytest.skip()

def check_value(): pass
"""


def read_prose(path):
    """The Markdown at `path` without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", path.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def list_anchors(path):
    """GitHub's anchor for each heading. A repeated heading gets the suffix -1, -2 and so on."""
    headings = re.findall(r"^#+ (.+)", read_prose(path), re.MULTILINE)
    slug_counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return [
        f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)
    ]


def find_broken_links(path):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(path))
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', prose):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = path.parent / unquote(url.path) if url.path else path
        if not target.exists() or (url.fragment and url.fragment not in list_anchors(target)):
            yield link


def find_inactive_tests(tests_directory, citations, output_directory):
    """Return the `(path, name)` pairs in `citations` that pytest does not collect, or may skip."""
    # pytest collects any file that is named on its command line, but discovers only test_*.py.
    paths = sorted({path for path, _ in citations if Path(path).name.startswith("test_")})
    script_path, report_path = Path(__file__).with_name("collect_tests.py"), output_directory / "tests.json"
    command_line = [sys.executable, "-P", script_path, report_path, *paths]
    result = subprocess.run(command_line, cwd=tests_directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    active_ids = {
        test_id for test_id, is_skippable in json.loads(report_path.read_text()).items() if not is_skippable
    }
    return [(path, name) for path, name in citations if f"{tests_directory / path}::{name}" not in active_ids]


def test_configuration_reference_is_current_and_describes_every_setting():
    script = runpy.run_path(ROOT / "scripts/configuration_reference.py")
    page = script["PAGE_PATH"].read_text("utf-8")
    assert page == script["render_page"](), "Run scripts/configuration_reference.py."
    assert "| `rate_per_second` | number | `50` |" in page
    assert not re.findall(r"^.*\|  \|$", page, re.MULTILINE)


def test_every_test_cited_by_the_security_page_is_collected_and_not_skipped(tmp_path):
    page = (ROOT / "docs/security.md").read_text("utf-8")
    citations = re.findall(r"`([\w/]+\.py)::(\w+)`", page)
    assert len(citations) > 40
    cited_paths = re.findall(r"`([\w/]+\.py)[`:]", page)
    assert [path for path in cited_paths if not (ROOT / "tests" / path).exists()] == []
    assert find_inactive_tests(ROOT / "tests", citations, tmp_path) == []


def test_citation_check_reports_skipped_and_uncollected_tests(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE_TEST_SOURCE)
    (tmp_path / "helpers.py").write_text("def test_active(): pass")
    citations = [("test_sample.py", name) for name in re.findall(r"def (\w+)", SAMPLE_TEST_SOURCE)]
    citations += [("test_sample.py", "test_missing"), ("helpers.py", "test_active")]
    assert citations[0] == ("test_sample.py", "test_active")
    assert find_inactive_tests(tmp_path, citations, tmp_path) == citations[1:]


def test_every_relative_link_and_anchor_resolves():
    assert {ROOT / "README.md", ROOT / "docs/security.md"} <= set(MARKDOWN_PATHS)
    assert [(path.name, link) for path in MARKDOWN_PATHS for link in find_broken_links(path)] == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    (tmp_path / "other.md").write_text("## `[auth]` keys\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Title\n[a](#title) [b](other.md#auth-keys) [c](https://example.com/#x) `[d](code.md)`\n"
        '[`e`](missing.md) [f](#absent) [g](other.md#comment) <img src="missing.png">\n'
    )
    assert list(find_broken_links(page)) == ["missing.md", "#absent", "other.md#comment", "missing.png"]
