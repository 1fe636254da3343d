"""Formats client reports as JSON, or as a table followed by the distinct problems."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from textwrap import fill

from gatelatch.doctor.findings import ClientReport
from gatelatch_shared.json_types import Json
from gatelatch_shared.text import replace_unprintable

_MAX_LINE_COLUMNS = 100


def build_json_report(mcp_url: str, reports: Sequence[ClientReport]) -> Json:
    clients = [
        {
            "client": report.client.name,
            "result": report.result,
            "identifies_by": report.identification_method,
            "passed": report.passed_checks,
            "problems": [{"check": name, **asdict(finding)} for name, finding in report.findings],
        }
        for report in reports
    ]
    return {"url": mcp_url, "clients": clients}


def format_text_report(reports: Sequence[ClientReport]) -> Iterator[str]:
    problems = list(dict.fromkeys(problem for report in reports for problem in report.findings))
    format_row = "{:<13}{:<13}{:<19}{:<8}{}".format
    yield format_row("Client", "Result", "Registration", "Passed", "Problems")
    for report in reports:
        problem_numbers = ", ".join(str(problems.index(problem) + 1) for problem in report.findings)
        yield format_row(
            report.client.name,
            report.result,
            report.identification_method or "-",
            len(report.passed_checks),
            problem_numbers or "-",
        )
    for number, (check_name, finding) in enumerate(problems, 1):
        yield ""
        yield _format_paragraph(f"{number}. ", f"[{finding.level}] {check_name}: {finding.problem}")
        yield _format_paragraph("   ", f"Fix: {finding.fix}")
    failed_checks = {check_name for check_name, _ in problems}
    passed_checks = dict.fromkeys(
        name for report in reports for name in report.passed_checks if name not in failed_checks
    )
    if passed_checks:
        yield ""
        yield _format_paragraph("", f"Passed: {', '.join(passed_checks)}.")


def _format_paragraph(prefix: str, text: str) -> str:
    return fill(
        replace_unprintable(text, " "),  # `text` quotes the server, which could inject escape sequences.
        _MAX_LINE_COLUMNS,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
