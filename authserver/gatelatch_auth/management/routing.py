"""Derives an operation's request validation and OpenAPI description from its handler's signature."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, create_model


@dataclass(frozen=True)
class Operation:
    id: str
    method: str
    path: str
    status: int
    handler: Callable[..., BaseModel | None]
    path_model: type[BaseModel]
    query_model: type[BaseModel] | None
    body_model: type[BaseModel] | None
    response_model: type[BaseModel] | None

    @property
    def url_rule(self) -> str:
        """`path` in Werkzeug's syntax."""
        return re.sub(r"\{(\w+)\}", r"<\1>", self.path)


def define_operation(
    method: str,
    path: str,
    handler: Callable[..., BaseModel | None],
    status: int = 200,
    *,
    operation_id: str | None = None,
) -> Operation:
    """`handler` takes the actor, the parameters of `path` in order, then a `query` or `body` model, if any.

    Its docstring is the summary and description. `operation_id` is public, and defaults to its name.
    """
    annotations = inspect.get_annotations(handler)
    _, *parameter_types = annotations.values()
    path_fields: dict[str, Any] = dict(zip(re.findall(r"\{(\w+)\}", path), parameter_types, strict=False))
    return Operation(
        operation_id or handler.__name__,
        method,
        path,
        status if annotations["return"] else 204,
        handler,
        create_model("PathParameters", **path_fields),
        annotations.get("query"),
        annotations.get("body"),
        annotations["return"],
    )
