"""The `[brand]` table."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, HttpUrl

from gatelatch_shared.settings.base import Section

LOGO_SUFFIXES = (".svg", ".png", ".jpg", ".jpeg", ".webp")


def _validate_image_suffix(path: Path) -> Path:
    # The logo is served without authentication, so a wrong path must not expose another type of file.
    if path.suffix.lower() not in LOGO_SUFFIXES:
        raise ValueError(f"the file extension must be one of {', '.join(LOGO_SUFFIXES)}")
    return path


class Brand(Section):
    """Branding of the sign-in, consent and console pages."""

    name: str = Field("Gatelatch", min_length=1)
    """The product name on every page."""
    logo: Annotated[Path, AfterValidator(_validate_image_suffix)] | None = None
    """Path of an SVG, PNG, JPEG or WebP file, relative to the config file. A square image fits best."""
    colour: str | None = Field(None, pattern=r"^#([0-9a-fA-F]{3}){1,2}$")
    """The colour of buttons and highlights, such as `#4f46e5`."""
    terms_url: HttpUrl | None = None
    """URL of your terms of service, linked from every page."""
    privacy_url: HttpUrl | None = None
    """URL of your privacy policy, linked from every page."""
