"""Routes for the brand's logo and colour, because the CSP forbids inline styles and other origins."""

from flask import Blueprint, Response, abort, send_file

from gatelatch_auth.core.app_context import get_app_context

blueprint = Blueprint("brand", __name__, url_prefix="/brand")


@blueprint.get("/logo", endpoint="logo")
def get_logo() -> Response:
    settings = get_app_context().settings
    if not settings.brand.logo or not (path := settings.path.parent / settings.brand.logo).is_file():
        abort(404)
    return send_file(path)


@blueprint.get("/colours.css", endpoint="colours")
def get_stylesheet() -> Response:
    settings = get_app_context().settings
    colour = settings.brand.colour or abort(404)
    return Response(
        f":root {{ --accent: {colour}; --on-accent: {_get_contrast_colour(colour)}; }}", mimetype="text/css"
    )


def _get_contrast_colour(colour: str) -> str:
    """Return black or white, whichever contrasts more with `colour`. The WCAG 2 ratio is at least 4.5:1."""
    digits = colour[1:] if len(colour) == 7 else "".join(digit * 2 for digit in colour[1:])
    channels = (byte / 255 for byte in bytes.fromhex(digits))
    red, green, blue = (
        channel / 12.92 if channel <= 0.04045 else ((channel + 0.055) / 1.055) ** 2.4 for channel in channels
    )
    return "#000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 else "#fff"
