"""The findings of checks, and their aggregate result for one client."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gatelatch.doctor.client_profiles import ClientProfile, IdentificationMethod

type Level = Literal["fail", "unreachable", "warn"]
type Findings = Iterator[Finding]
type Checks[Subject] = Mapping[str, Callable[[Subject, ClientProfile], Findings]]
"""Check functions, by the check name that `doctor --json` reports."""

_LEVELS_BY_SEVERITY: tuple[Level, ...] = ("fail", "unreachable", "warn")


@dataclass(frozen=True)
class Finding:
    """The field names are keys of `doctor --json`."""

    level: Level
    problem: str
    fix: str


def create_failure(problem: str, fix: str) -> Finding:
    return Finding("fail", problem, fix)


def create_warning(problem: str, fix: str) -> Finding:
    return Finding("warn", problem, fix)


@dataclass
class ClientReport:
    client: ClientProfile
    identification_method: IdentificationMethod | None
    passed_checks: list[str] = field(default_factory=list)
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    """(check name, finding) pairs."""

    def run_checks[Subject](self, checks: Checks[Subject], subject: Subject) -> None:
        for check_name, check in checks.items():
            try:
                findings = [(check_name, finding) for finding in check(subject, self.client)]
            except NotApplicableError:
                continue
            self.findings += findings
            if not findings:
                self.passed_checks.append(check_name)

    @property
    def result(self) -> Level | Literal["ok"]:
        levels = {finding.level for _, finding in self.findings}
        return next((level for level in _LEVELS_BY_SEVERITY if level in levels), "ok")

    @property
    def has_failed(self) -> bool:
        return self.result == "fail"


class NotApplicableError(Exception):
    """The check's precondition does not hold for this client, so it neither passes nor fails."""


def skip_unless(condition: object) -> None:
    if not condition:
        raise NotApplicableError


def get_or_skip[Value](value: Value | None) -> Value:
    if value is None:
        raise NotApplicableError
    return value
