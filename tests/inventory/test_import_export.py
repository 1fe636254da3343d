import csv
import io
import json
import stat
import time
from uuid import UUID

import pytest

from inventory.factories import SAMPLE_RECORDS, build_holding, build_item, build_location, build_price

PLAIN_CSV = """\
Name,Location,Quantity,Price,Currency,Last seen,Colour
Rice,Kitchen / Pantry,1250.5,3.20,EUR,2026-03-14,white
"Nails, 40 mm",Garage,1.125,0.04,EUR,2026-02-01,
"""
EQUIVALENT_CSV_DIALECTS = {
    "semicolons and decimal commas": """\
Name;Location;Quantity;Price;Currency;Last seen;Colour
Rice;Kitchen / Pantry;1.250,5;3,20;EUR;14.03.2026;white
Nails,\u00a040  mm;Garage;1,125;0,04;EUR;01.02.2026;
""",
    "tabs, a title, empty rows and a total": """\
\ufeffOur things, by name\t\t\r
\r
 ITEM \tPlace\tQty\tUnit price\tLast seen\tColour\t\r
Rice \tKitchen > Pantry\t1,250.5\t€3.20\t3/14/2026\twhite\t\r
\t\t\t\t\t\t\r
Nails, 40 mm\tGarage\t1.125\t0.04 EUR\t2/1/2026\t\t\r
Total\t\t1251.625\r
""",
}


def write_csv(directory, text, encoding="utf-8"):
    path = directory / "sheet.csv"
    path.write_bytes(text.encode(encoding))
    return path


def list_rows_without_ids(inventory_client):
    return [
        {name: value for name, value in row.items() if name != "item_id"}
        for row in inventory_client.find_rows()
    ]


@pytest.mark.parametrize("file_name", ["out.json", "out.csv"])
def test_export_import_round_trip_is_lossless(inventory_client, tmp_path, file_name):
    source, target = inventory_client, inventory_client.create_client()
    source.upsert_records(
        **SAMPLE_RECORDS, provenance={"observed_on": "2025-05-05", "observer": "@cook", "note": "two\nlines"}
    )
    edge_case_fields = {
        "aliases": ["a;b", "[c]"],
        "barcode": "007",
        "attributes": {"n": [1.5, 2**70 + 1, None, {"é": ""}], "": 0},
    }
    item_ids = source.upsert_records(
        locations=[build_location("'=1", name='Kitchen, "old"')],
        items=[
            build_item(
                "=cmd",
                name="=1+1",
                category="tools",
                minimum_quantity="0",
                price=build_price("1.125"),
                **edge_case_fields,
            ),
            build_item("total", name="'tis -", barcode="1E+5"),
            build_item("gone"),
        ],
        holdings=[
            build_holding("=cmd", "'=1", "1.125", verification="estimated"),
            build_holding("gone", "shelf", "0"),
        ],
        allow_similar_names=True,
    )
    source.call_tool("archive_inventory_item", item_id=item_ids["gone"])
    source.run_command("export", tmp_path / file_name)
    target.run_command("import", tmp_path / file_name)
    assert target.export_json() == source.export_json()
    for tool, arguments in [("get_inventory_snapshot", {"include_archived": True}), ("get_activity", {})]:
        assert target.call_tool(tool, **arguments) == source.call_tool(tool, **arguments)
    repeated_changes = target.run_command("import", tmp_path / file_name, "--json")["changes"]
    assert {outcome for counts in repeated_changes.values() for outcome in counts} == {"unchanged"}


def test_csv_export_escapes_formulas_and_numeric_text(inventory_client):
    inventory_client.upsert_records(
        items=[build_item("-1", name="=HYPERLINK(1)", category="@x", unit="+1", barcode="007")]
    )
    cells = [
        cell
        for row in csv.reader(io.StringIO(inventory_client.run_command("export", "--format", "csv")))
        for cell in row
    ]
    assert {"'=HYPERLINK(1)", "'007"} <= set(cells)
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


def test_csv_import_is_idempotent_and_dry_run_stores_nothing(inventory_client, tmp_path):
    assert "dry run" in inventory_client.run_command("import", write_csv(tmp_path, PLAIN_CSV), "--dry-run")
    assert inventory_client.find_rows() == []
    for _ in range(2):
        assert "attributes: 'Colour'" in inventory_client.run_command(
            "import", write_csv(tmp_path, PLAIN_CSV)
        )
    assert inventory_client.get_quantities() == {
        ("rice", "kitchen-pantry"): "1250.5",
        ("nails-40-mm", "garage"): "1.125",
    }
    rice = inventory_client.find_rows("white")[0]
    assert (rice["location"], rice["price"], rice["observed_on"]) == (
        "Kitchen / Pantry",
        build_price("3.20"),
        "2026-03-14",
    )


@pytest.mark.parametrize("dialect", EQUIVALENT_CSV_DIALECTS)
def test_csv_dialects_import_identically(inventory_client, tmp_path, dialect):
    other_client = inventory_client.create_client()
    inventory_client.run_command("import", write_csv(tmp_path, PLAIN_CSV))
    other_client.run_command("import", write_csv(tmp_path, EQUIVALENT_CSV_DIALECTS[dialect]))
    assert list_rows_without_ids(other_client) == list_rows_without_ids(inventory_client)


def test_ambiguous_or_invalid_file_reports_position_and_stores_nothing(inventory_client, tmp_path):
    for text, expected_message in [
        ("name;quantity\nRice;1.250", "line 2: quantity '1.250' could be 1.250 or 1250: pass --decimal"),
        ("name,last seen\nRice,01/02/2026", "could be 2026-01-02 or 2026-02-01: pass --dates"),
        ("name,price\nRice,3", "line 2: price has no currency"),
        ("name,price\nRice,$3", "'$', which is not a currency code"),
        ("name,quantity\nRice,1\nCounted in May", "line 3: 'Counted in May' is the only cell in its row"),
        ("name,price,currency\nRice,£3,EUR", "both EUR and GBP"),
        ("name,barcode\nRice,9.78014E+12", "lost digits"),
        ("name,quantity\nRice,1\nOil,-2", "line 3: quantity '-2' is not a number"),
        ("name,quantity\nRice,1,5", "line 2: a cell has no heading"),
        ("name,quantity\nRice,1\nRice,2", "line 3: 'rice / unsorted' is listed twice"),
        ("name,unit\nRice,kg\nRice,g", "line 2 and line 3 are both item 'rice', but differ in unit"),
        (
            "name,category\nSaw,Tools\nAxe,tools",
            "line 3: 'tools' nearly matches the existing category 'Tools'",
        ),
        ("name,qty,count\nRice,1,2", "'qty' and 'count' mean the same"),
        ('name,unit\n"Rice,kg\nOil,l', "line 2: unexpected end of data"),
        ("name,room,Amount (kg)\nRice,Kitchen,3", "'Amount (kg)' may be the quantity"),
        ('{"items": [{"key": "a", "name": "A", "attributes": {"a": 1e999}}]}', "not finite"),
        ("Rice,1", "no header row"),
        ('{"items": [{"key": "a"}]}', "items[0]: name"),
        ('{"items": [', "not JSON"),
        (
            '{"items": [{"key": "a", "name": "A", "attributes": {"a": ' + "[" * 50 + "]" * 50 + "}}]}",
            "deep",
        ),
    ]:
        assert expected_message in inventory_client.run_failing_command("import", write_csv(tmp_path, text))
    assert "--encoding" in inventory_client.run_failing_command(
        "import", write_csv(tmp_path, "name\nCrème", "cp1252")
    )
    assert inventory_client.find_rows() == []


def test_import_options_resolve_ambiguous_values(inventory_client, tmp_path):
    file = write_csv(tmp_path, "name;quantity;price;last seen\nCrème;1.250;$3;01/02/2026", "cp1252")
    inventory_client.run_command(
        "import", file, "--encoding", "cp1252", "--decimal", "comma", "--dates", "dmy", "--currency", "cad"
    )
    (row,) = inventory_client.find_rows("creme")
    assert (row["quantity"], row["price"], row["observed_on"]) == (
        "1250",
        build_price("3", "CAD"),
        "2026-02-01",
    )


def test_csv_name_resolves_to_existing_record_without_key_collision(inventory_client, tmp_path):
    inventory_client.upsert_records(
        locations=[build_location("g"), build_location("s", "g", name="Shelf")],
        items=[build_item("c"), build_item("h", name="Hammer")],
    )
    inventory_client.run_command("import", write_csv(tmp_path, "title,where\nhammer,shelf\nC++,G / Shelf"))
    assert inventory_client.get_quantities() == {("c", None): "0", ("h", "s"): "1", ("c-2", "s"): "1"}


def test_csv_row_with_same_name_does_not_overwrite_different_item(inventory_client, tmp_path):
    for _ in range(2):
        inventory_client.run_command(
            "import", write_csv(tmp_path, "title,author,isbn\nPoems,Keats,1\n망치,,")
        )
    for row, field in [("Poems,Yeats,", "authors"), ("Poems,,2", "barcode")]:
        output = inventory_client.run_failing_command(
            "import", write_csv(tmp_path, f"title,author,isbn\n{row}")
        )
        assert f"is item 'poems', but differs in {field}" in output
    inventory_client.run_command("import", write_csv(tmp_path, "title\n망치!"))
    assert [row["name"] for row in inventory_client.find_rows()] == ["Poems", "망치", "망치!"]


def test_export_and_import_write_audit_records(inventory_client, tmp_path):
    inventory_client.run_failing_command("export", tmp_path / "absent" / "out.json")
    inventory_client.run_command("import", write_csv(tmp_path, PLAIN_CSV), "--dry-run")
    inventory_client.run_command("import", write_csv(tmp_path, PLAIN_CSV))
    inventory_client.export_json("--test")
    records = inventory_client.instance.get_audit_records(inventory_client.workspace)
    assert [(row["action"], row["detail"]) for row in records if row["action"].startswith("inventory.")] == [
        ("inventory.exported", "standard output (test mode)"),
        ("inventory.imported", "sheet.csv"),
    ]


def test_sample_data_is_opt_in_and_requires_empty_inventory(inventory_client):
    inventory_client.run_command("sample", "--test")
    assert inventory_client.find_rows() == []
    inventory_client.run_command("sample")
    assert [row["location"] for row in inventory_client.find_rows("batteries")] == [
        "Garage / Shelf 2",
        "Kitchen / Drawer",
    ]
    assert inventory_client.call_tool("get_inventory_status")["count"] == 3
    assert "already has items" in inventory_client.run_failing_command("sample")


def test_export_replaces_file_with_mode_0600_and_leaves_no_temporary_file(inventory_client, tmp_path):
    path = tmp_path / "out.json"
    path.write_text("previous export")
    path.chmod(0o644)
    inventory_client.run_command("export", path)
    assert json.loads(path.read_text()) == inventory_client.export_json()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_export_replaces_a_symbolic_link_and_keeps_its_target(inventory_client, tmp_path):
    link_path, target_path = tmp_path / "out.json", tmp_path / "target"
    target_path.write_text("unrelated")
    link_path.symlink_to(target_path)
    inventory_client.run_command("export", link_path)
    assert not link_path.is_symlink() and target_path.read_text() == "unrelated"


def test_new_ids_sort_after_older_ids_and_pagination_ignores_id_order(inventory_client, tmp_path):
    # The greatest ID that the generator before `uuid.uuid7` could produce in the previous millisecond.
    timestamp = f"{time.time_ns() // 1_000_000 - 1:012x}"
    older_id = f"{timestamp[:8]}-{timestamp[8:]}-7fff-8fff-ffffffffffff"
    maximum_id = "ffffffff-ffff-ffff-ffff-ffffffffffff"
    path = tmp_path / "items.json"
    items = [build_item("maximum", id=maximum_id), build_item("older", id=older_id)]
    path.write_text(json.dumps({"items": items}))
    inventory_client.run_command("import", path)
    new_id = inventory_client.upsert_records(items=[build_item("new")])["new"]
    assert UUID(new_id).version == 7 and older_id < new_id
    creation_order = [maximum_id, older_id, new_id]
    for tool, arguments, expected_ids in [
        ("find_inventory", {"query": ""}, creation_order),
        ("get_inventory_snapshot", {}, creation_order),
        ("get_activity", {}, creation_order[::-1]),
    ]:
        pages = inventory_client.iterate_pages(tool, **arguments, limit=1)
        assert [row["item_id"] for page in pages for row in page["items"]] == expected_ids
