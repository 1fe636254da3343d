"""Type aliases for JSON values."""

from typing import Any

Json = dict[str, Any]
"""A JSON object. It is a plain alias because pydantic would publish a `type` alias as a `$ref`."""
