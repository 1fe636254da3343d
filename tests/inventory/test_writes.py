from inventory.factories import (
    MEMBER_NAME,
    SAMPLE_QUANTITIES,
    SAMPLE_RECORDS,
    build_holding,
    build_item,
    build_location,
    build_price,
)


def build_move(quantity, source="shelf", target="kitchen", item_key="hammer"):
    return {
        "item_key": item_key,
        "from_location_key": source,
        "to_location_key": target,
        "quantity": quantity,
    }


def test_upsert_sets_quantities_and_preserves_ids_and_omitted_fields(inventory_client):
    item_ids = inventory_client.upsert_records(**SAMPLE_RECORDS)
    assert inventory_client.upsert_records(**SAMPLE_RECORDS) == item_ids
    assert inventory_client.get_quantities() == SAMPLE_QUANTITIES
    inventory_client.upsert_records(
        items=[build_item("hammer", name="Mallet", category=None)],
        holdings=[build_holding("hammer", "shelf", "10.0")],
    )
    row = inventory_client.find_rows("mallet")[1]
    assert (row["item_id"], row["quantity"], row["price"]) == (item_ids["hammer"], "10", build_price("18.50"))
    assert "category" not in row and inventory_client.find_keys("tools") == []


def test_attributes_are_merged_and_removed_only_by_name(inventory_client):
    attributes = {"z": None, "size": {"w": 1.5, "h": 2}, "tags": ["a"], "on": 1, "big": 2**70}
    (item_id,) = inventory_client.upsert_records(items=[build_item("box", attributes=attributes)]).values()
    inventory_client.upsert_records(items=[build_item("box", attributes={"on": True})])
    assert inventory_client.find_rows()[0]["attributes"]["on"] is True
    change = {"attributes": {"size": {"h": 3}}, "remove_attributes": ["on"]}
    updated_item = inventory_client.call_tool("update_inventory_item", item_id=item_id, item=change)["item"]
    assert updated_item["attributes"] == {"z": None, "size": {"w": 1.5, "h": 3}, "tags": ["a"], "big": 2**70}


def test_merged_attributes_are_limited_to_256_kib(inventory_client):
    for letter in "xy":
        inventory_client.upsert_records(items=[build_item("box", attributes={"a": letter * 260_000})])
    assert inventory_client.find_rows()[0]["attributes"] == {"a": "y" * 260_000}
    assert inventory_client.call_tool("get_activity")["items"][0]["action"] == "item_updated"
    error = inventory_client.get_upsert_error(items=[build_item("box", attributes={"b": "x" * 3000})])
    assert list(error["fields"]) == ["items.0.attributes"]


def test_rejected_write_names_field_and_changes_nothing(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS)
    original = inventory_client.export_json()
    relation = {"from_location_key": "shelf", "relation": "above", "to_location_key": "shelf"}
    for code, field, arguments in [
        ("not_found", "holdings.0.location_key", {"holdings": [build_holding("rice", "attic", "1")]}),
        ("not_found", "holdings.0.item_key", {"holdings": [build_holding("salt", "shelf", "1")]}),
        ("not_found", "locations.0.parent_key", {"locations": [build_location("box", "attic")]}),
        ("invalid_input", "locations.0.parent_key", {"locations": [build_location("garage", "shelf")]}),
        (
            "invalid_input",
            "locations.0.parent_key",
            {"locations": [build_location("a", "b"), build_location("b", "a")]},
        ),
        ("invalid_input", "holdings.0.quantity", {"holdings": [build_holding("hammer", "shelf", "0.5")]}),
        ("invalid_input", "holdings.0.quantity", {"holdings": [build_holding("hammer", "shelf", "9" * 12)]}),
        ("invalid_input", "holdings.1.item_key", {"holdings": [build_holding("rice", "shelf", "1")] * 2}),
        ("invalid_input", "items.0", {"items": [build_item("rice", tracking="discrete")]}),
        ("invalid_input", "location_relations.0.to_location_key", {"location_relations": [relation]}),
        ("invalid_input", "items", {"items": [build_item(f"k{number}") for number in range(101)]}),
    ]:
        error = inventory_client.get_upsert_error(
            **{"items": [build_item("fine")], "locations": [build_location("porch")]} | arguments
        )
        assert (error["code"], list(error["fields"])) == (code, [field])
    assert inventory_client.export_json() == original


def test_malformed_values_and_oversized_writes_return_invalid_input(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS)
    quantities = ["-1", "1e3", "NaN", "1,5", "", "1\n", "٣", "0.0000001", 1.5]
    invalid_arguments = [{"holdings": [build_holding("rice", "shelf", quantity)]} for quantity in quantities]
    invalid_arguments += [{"items": [build_item("x", name=name)]} for name in ("", " ", "a\x00", "x" * 301)]
    invalid_arguments += [
        {"provenance": {"observed_on": day}} for day in ("2026-02-30", "1/2/2026", "2999-01-01")
    ]
    invalid_arguments += [
        {"items": [build_item("x", price=build_price("1", "euro"))]},
        {"items": [build_item("x", colour="red")]},
    ]
    invalid_arguments += [
        {"items": [build_item(f"k{number}", attributes={"a": "x" * 3000}) for number in range(100)]}
    ]
    codes = [inventory_client.get_upsert_error(**arguments)["code"] for arguments in invalid_arguments]
    assert codes == ["invalid_input"] * len(invalid_arguments)
    assert inventory_client.get_quantities() == SAMPLE_QUANTITIES


def test_similar_name_is_rejected_unless_allow_similar_names_is_set(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS)
    inventory_client.upsert_records(
        locations=[
            build_location("s1", "garage", name="Rack 1"),
            build_location("top", "garage", name="Top drawer"),
        ]
    )
    for category in ("tools", "Tool", "Tols", "Töols", "Tolos", "Toools", "Toold"):
        error = inventory_client.get_upsert_error(items=[build_item("saw", category=category)])
        assert "category 'Tools'" in error["message"]
    for name, parent_key, key in [
        ("Kitchn", None, "kitchen"),
        ("shelf", None, "shelf"),
        ("Drawer, top", "garage", "top"),
    ]:
        error = inventory_client.get_upsert_error(locations=[build_location("new", parent_key, name=name)])
        assert f"(key '{key}')" in error["message"]
    assert inventory_client.get_upsert_error(
        items=[build_item("a", category="Paint"), build_item("b", category="paints")]
    )
    distinct_locations = [
        build_location("s2", "garage", name="Rack 2"),
        build_location("t2", "kitchen", name="Top drawer"),
    ]
    inventory_client.upsert_records(locations=distinct_locations, items=[build_item("doll", category="Toys")])
    inventory_client.upsert_records(items=[build_item("saw", category="Tool")], allow_similar_names=True)
    assert inventory_client.find_keys(category="Tool") == ["saw"]


def test_distinct_labels_and_short_words_are_not_near_matches(inventory_client):
    name_pairs = [
        *[("Shelf 1", "Shelf 2"), ("Bin A", "Bin B"), ("Bin A10", "Bin B10"), ("Rack 1", "Rack 1A")],
        *[("East wing", "West wing"), ("Cables", "Tables"), ("Plates", "Plants"), ("Pens", "Pans")],
        *[("Row 1 bin 2", "Row 2 bin 1"), ("Part II", "Part III"), ("Zone ABC", "Zone ABD")],
    ]
    for names in zip(*name_pairs, strict=True):
        inventory_client.upsert_records(
            locations=[build_location(name, name=name) for name in names],
            items=[build_item(name, category=name) for name in names],
        )
    for name, existing_name in [("shelf 01", "Shelf 1"), ("Bin A-10", "Bin A10"), ("Eastwing", "East wing")]:
        error = inventory_client.get_upsert_error(locations=[build_location("new", name=name)])
        assert f"location {existing_name!r}" in error["message"]


def test_move_preserves_total_and_is_idempotent(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS)
    first_result = inventory_client.call_tool("move_inventory", **build_move("2"), idempotency_key="once")
    assert (
        inventory_client.call_tool("move_inventory", **build_move("2"), idempotency_key="once")
        == first_result
    )
    error = inventory_client.call_failing_tool("move_inventory", **build_move("1"), idempotency_key="once")
    assert error["code"] == "conflict"
    inventory_client.call_tool("move_inventory", **build_move("0.1", "kitchen", "shelf", "rice"))
    expected_quantities = {("hammer", "kitchen"): "3", ("rice", "kitchen"): "0.2", ("rice", "shelf"): "0.1"}
    for code, arguments in [
        ("precondition_failed", build_move("4", "kitchen", "shelf")),
        ("precondition_failed", build_move("1")),
        ("invalid_input", build_move("0.0", "kitchen", "shelf")),
        ("invalid_input", build_move("0.5", "kitchen", "shelf")),
        ("invalid_input", build_move("1", "kitchen", "kitchen")),
        ("not_found", build_move("1", "kitchen", "attic")),
    ]:
        assert inventory_client.call_failing_tool("move_inventory", **arguments)["code"] == code
    assert inventory_client.get_quantities() == expected_quantities


def test_update_changes_only_specified_fields_and_holdings(inventory_client):
    item_ids = inventory_client.upsert_records(**SAMPLE_RECORDS)
    change = {
        "item": {"aliases": ["mallet"], "price": None},
        "holdings": [{"location_key": "shelf", "quantity": "0"}],
    }
    item = inventory_client.call_tool("update_inventory_item", item_id=item_ids["hammer"], **change)["item"]
    assert (item["name"], item["total_quantity"], "price" in item) == ("Hammer", "1", False)
    assert [row["quantity"] for row in inventory_client.find_rows("mallet")] == ["1", "0"]


def test_audit_verifies_and_corrects_only_listed_holdings(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS, provenance={"observed_on": "2020-01-01"})
    inventory_client.upsert_records(items=[build_item("salt")])
    audit = {"location_key": "kitchen", "location_status": "verified", "provenance": {"observer": "the cook"}}
    error = inventory_client.call_failing_tool("audit_inventory", **audit, holdings=[{"item_key": "salt"}])
    assert error["code"] == "invalid_input"
    result = inventory_client.call_tool(
        "audit_inventory", **audit, holdings=[{"item_key": "rice"}, {"item_key": "salt", "quantity": "2"}]
    )
    assert result["corrections"] == [{"item_key": "salt", "recorded": "0", "counted": "2"}]
    assert result["not_checked"] == [{"item_key": "hammer", "quantity": "1"}]
    assert (result["location"]["verification"], result["location"]["freshness"]) == ("verified", "current")
    observations = [
        (row["verification"], row["freshness"], row["observer"])
        for row in inventory_client.find_rows(location_key="kitchen")
    ]
    assert observations == [("unverified", "stale", MEMBER_NAME), *[("verified", "current", "the cook")] * 2]


def test_relation_with_remove_flag_is_deleted(inventory_client):
    inventory_client.upsert_records(**SAMPLE_RECORDS)
    inventory_client.upsert_records(
        location_relations=[SAMPLE_RECORDS["location_relations"][0] | {"remove": True}]
    )
    assert inventory_client.call_tool("get_inventory_snapshot")["location_relations"] == []


def test_archive_hides_item_and_restore_is_lossless(inventory_client):
    rice_id = inventory_client.upsert_records(**SAMPLE_RECORDS)["rice"]
    original = inventory_client.find_rows("rice")
    inventory_client.call_tool("archive_inventory_item", item_id=rice_id)
    assert (
        inventory_client.find_rows("rice")
        == inventory_client.call_tool("get_inventory_status")["items"]
        == []
    )
    assert inventory_client.find_rows("rice", include_archived=True)[0]["archived"] is True
    error = inventory_client.get_upsert_error(items=[build_item("rice")])
    assert error["code"] == "precondition_failed" and rice_id in error["message"]
    inventory_client.call_tool("restore_inventory_item", item_id=rice_id)
    assert inventory_client.find_rows("rice") == original
    assert inventory_client.call_tool("get_inventory_status")["count"] == 1


def test_delete_requires_confirmation_and_keeps_events(inventory_client):
    hammer_id = inventory_client.upsert_records(**SAMPLE_RECORDS)["hammer"]
    error = inventory_client.call_failing_tool("delete_inventory_item", item_id=hammer_id)
    assert error["code"] == "confirmation_required" and "archive_inventory_item" in error["message"]
    inventory_client.call_tool("delete_inventory_item", item_id=hammer_id, confirm=True)
    assert inventory_client.find_keys("hammer", include_archived=True) == []
    assert (
        inventory_client.call_tool("get_activity", item_id=hammer_id)["items"][0]["action"] == "item_deleted"
    )
    assert (
        inventory_client.upsert_records(items=[build_item("hammer", category="Tool")])["hammer"] != hammer_id
    )
    assert inventory_client.get_quantities() == {("rice", "kitchen"): "0.3", ("hammer", None): "0"}


def test_workspaces_and_modes_are_isolated(inventory_client):
    hammer_id = inventory_client.upsert_records(**SAMPLE_RECORDS)["hammer"]
    unknown_id = "00000000-0000-0000-0000-000000000000"
    arguments_by_tool = {
        "update_inventory_item": {"item": {"name": "x"}},
        "delete_inventory_item": {"confirm": True},
    }
    arguments_by_tool |= {"archive_inventory_item": {}, "restore_inventory_item": {}}
    arguments_by_tool |= {"get_activity": {}, "get_book_details": {}}
    for other_client in (
        inventory_client.create_client(),
        inventory_client.create_client(workspace=inventory_client.workspace, mode="test"),
    ):
        other_client.upsert_records(
            items=[build_item("saw", category="tool")], locations=[build_location("garages")]
        )
        assert other_client.find_keys() == ["saw"] and other_client.find_keys("hammer") == []
        assert other_client.call_tool("get_inventory_stats")["holding_count"] == 0
        for tool, arguments in arguments_by_tool.items():
            existing_error, unknown_error = (
                str(other_client.call_failing_tool(tool, item_id=item_id, **arguments))
                for item_id in (hammer_id, unknown_id)
            )
            assert "not_found" in existing_error
            assert existing_error.replace(hammer_id, unknown_id) == unknown_error
    assert inventory_client.get_quantities() == SAMPLE_QUANTITIES


def test_only_overwriting_and_deleting_tools_have_destructive_hint(inventory_client):
    write_tools = [
        tool
        for tool in inventory_client.call_client_method("list_tools").tools
        if not tool.annotations.read_only_hint
    ]
    destructive_names = {tool.name for tool in write_tools if tool.annotations.destructive_hint}
    assert destructive_names == {"bulk_upsert_inventory", "update_inventory_item", "delete_inventory_item"}
    assert len(write_tools) == 7
    assert all("idempotency_key" in tool.input_schema["required"] for tool in write_tools)
