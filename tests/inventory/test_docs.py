import asyncio
import runpy
from pathlib import Path


def test_reference_page_matches_generator_output():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "inventory_reference.py"))
    expected = asyncio.run(script["render_page"]())
    assert script["PAGE_PATH"].read_text("utf-8") == expected, "run scripts/inventory_reference.py"
