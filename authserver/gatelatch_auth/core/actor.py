"""The principal to whom a change is attributed."""

from dataclasses import dataclass
from typing import Protocol


class Principal(Protocol):
    """The attributes of an actor that an audit record stores: a `Member` or an `Operator`."""

    @property
    def name(self) -> str: ...

    @property
    def member_id(self) -> str | None: ...


@dataclass(frozen=True)
class Operator:
    """An actor with authority over the whole instance."""

    name: str

    @property
    def member_id(self) -> None:
        return None
