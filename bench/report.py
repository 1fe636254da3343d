"""Formats results as a Markdown table and as an SVG chart. A scenario's first result is its baseline."""

from html import escape

TABLE_HEADER = (
    "| Scenario | Server | CPU µs | Operations/s | p99 ms | Largest process MB | CPU ratio |\n"
    "|---|---|--:|--:|--:|--:|--:|"
)


def format_rows(results):
    """Return the table rows of one scenario."""
    return "\n".join(_format_row(result, baseline=results[0]) for result in results)


def _format_row(result, baseline):
    values = result.cpu_us, result.operations_per_second, result.p99_ms, result.max_rss_mb
    ratio = "" if result is baseline else f"{result.cpu_us / baseline.cpu_us:.2f}"
    cells = result.scenario, result.server, *(f"{value:,.0f}" for value in values), ratio
    return f"| {' | '.join(cells)} |"


def render_chart(groups):
    """`groups` holds each scenario's results. A group's bars are scaled to its highest CPU time."""
    elements, y = [], 8
    for results in groups:
        y += 26
        elements.append(f'<text x="12" y="{y}" font-weight="600">{escape(results[0].scenario)}</text>')
        max_cpu_us = max(result.cpu_us for result in results)
        for result in results:
            y += 18
            width = 380 * result.cpu_us / max_cpu_us
            colour = "#0f766e" if result is results[0] or result.server.startswith("Gatelatch") else "#a8b0b9"
            elements.append(
                f'<text x="250" y="{y}" text-anchor="end">{escape(result.server)}</text>'
                f'<rect x="258" y="{y - 11}" width="{width:.0f}" height="13" rx="2" fill="{colour}"/>'
                f'<text x="{264 + width:.0f}" y="{y}">{result.cpu_us:,.0f} µs</text>'
            )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 730 {y + 16}" '
        'font-family="sans-serif" font-size="12">\n'
        '<title>Server CPU per request</title>\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )
