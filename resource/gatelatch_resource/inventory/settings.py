"""The operator's `[resources.inventory.options]`."""

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, ValidationError

from gatelatch_resource.toolkit import UserError, format_validation_error, options


class InventorySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    stale_after_days: int = Field(90, ge=0, le=36500)
    """The number of days after its last observation at which a record becomes stale."""
    max_records: int = Field(100, ge=1, le=10_000)
    """The maximum number of records in each list of one write."""
    max_write_bytes: int = Field(256 * 1024, ge=1024)
    """The maximum size of one write's records, in bytes of JSON."""
    catalogue_url: HttpUrl = HttpUrl("https://openlibrary.org")
    """The base URL of Open Library."""
    catalogue_contact: str | None = Field(None, pattern=r"^[ -~]+$")
    """An email address for the `User-Agent` header, which Open Library requests from regular users."""
    catalogue_timeout_seconds: float = Field(5, gt=0)
    """The timeout of one request to Open Library."""
    catalogue_retries: int = Field(2, ge=0, le=10)
    """The number of retries after a timeout, a connection error, a 429 or a 5xx."""


def get_settings() -> InventorySettings:
    try:
        return InventorySettings.model_validate(options())
    except ValidationError as error:
        raise UserError(f"The inventory's options are invalid: {format_validation_error(error)}") from None
