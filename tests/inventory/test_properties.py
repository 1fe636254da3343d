import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import product

from inventory.factories import build_holding, build_item, build_location

# Each test makes fewer calls than the rate limiter's default burst.
LOCATION_KEYS, ITEM_KEYS = "abcd", ("nails", "oil")


def build_random_write(rng):
    source, target = rng.sample(LOCATION_KEYS, 2)
    if rng.random() < 0.3:
        return "bulk_upsert_inventory", {"locations": [build_location(source, target)]}
    location_keys = {"from_location_key": source, "to_location_key": target}
    quantity = rng.choice(["0.1", "1", "2.5", "3"])
    return "move_inventory", {"item_key": rng.choice(ITEM_KEYS), "quantity": quantity} | location_keys


def test_concurrent_moves_and_retries_conserve_quantities_and_create_no_cycle(inventory_client):
    expected_quantities = {(item_key, key): Decimal(3) for item_key in ITEM_KEYS for key in LOCATION_KEYS}
    holdings = [build_holding(*pair, "3") for pair in expected_quantities]
    inventory_client.upsert_records(
        locations=[build_location(key) for key in LOCATION_KEYS],
        items=[build_item(key) for key in ITEM_KEYS],
        holdings=holdings,
    )
    outcomes = set()
    for seed in range(4):
        rng = random.Random(seed)
        writes = {f"{seed}-{index}": build_random_write(rng) for index in range(20)}
        idempotency_keys = [key for key in writes for _ in range(rng.randint(1, 3))]
        rng.shuffle(idempotency_keys)
        calls = []
        with ThreadPoolExecutor(8) as pool:
            for key in idempotency_keys:
                tool, arguments = writes[key]
                future = pool.submit(
                    inventory_client.call_tool_unchecked, tool, **arguments, idempotency_key=key
                )
                calls.append((key, future))
        codes = {(key, future.result().structured_content.get("code", "ok")) for key, future in calls}
        outcomes |= {code for _, code in codes}
        for tool, arguments in (writes[key] for key, code in codes if code == "ok"):
            if tool == "move_inventory":
                item_key, quantity = arguments["item_key"], Decimal(arguments["quantity"])
                expected_quantities[item_key, arguments["from_location_key"]] -= quantity
                expected_quantities[item_key, arguments["to_location_key"]] += quantity
        snapshot = inventory_client.call_tool("get_inventory_snapshot")
        stored_quantities = {
            (row["item_key"], row["location_key"]): Decimal(row["quantity"]) for row in snapshot["holdings"]
        }
        assert stored_quantities == {
            pair: quantity for pair, quantity in expected_quantities.items() if quantity
        }
        assert min(stored_quantities.values()) > 0
        assert {row["total_quantity"] for row in snapshot["items"]} == {"12"}
        parents = {row["location_key"]: row["parent_key"] for row in snapshot["locations"]}
        for key in LOCATION_KEYS:
            for _ in LOCATION_KEYS:
                key = parents.get(key)
            assert key is None
    # Both an excessive move and a cycle were attempted. A retry concurrent with its original may conflict.
    assert outcomes - {"conflict"} == {"ok", "precondition_failed", "invalid_input"}


def test_concurrent_first_writes_create_one_partition_per_workspace(inventory_client):
    clients = [inventory_client, inventory_client.create_client(), inventory_client.create_client()]
    with ThreadPoolExecutor(9) as pool:
        list(
            pool.map(
                lambda number: clients[number % 3].upsert_records(items=[build_item(f"k{number}")]), range(9)
            )
        )
    assert [sorted(client.find_keys()) for client in clients] == [
        [f"k{number + offset}" for offset in (0, 3, 6)] for number in range(3)
    ]


def test_pagination_returns_each_row_once_during_concurrent_inserts(inventory_client):
    rng, vocabulary = random.Random(6), ["bolt", "bolts", "bolthole", "nut", "red"]
    items = [
        build_item(
            f"k{number}",
            name=" ".join(rng.sample(vocabulary, rng.randint(1, 2))),
            attributes={"a": rng.choice(vocabulary)},
        )
        for number in range(30)
    ]
    holdings = [
        build_holding(item["key"], key, "1")
        for item in items
        for key in rng.sample(LOCATION_KEYS, rng.randint(0, 3))
    ]
    inventory_client.upsert_records(
        locations=[build_location("a"), build_location("b", "a"), build_location("c"), build_location("d")],
        items=items,
        holdings=holdings,
    )
    tools, queries = ["find_inventory", "get_inventory_snapshot"], ["bolt", "", "red nut", "bol"]

    def list_row_keys(page):
        return [(row["item_key"], row.get("location_key")) for row in page["items"]]

    for index, (tool, query) in enumerate(product(tools, queries)):
        filters = {"query": query, "location_key": rng.choice([None, None, "a"])}
        limit = rng.randint(2, 7)
        expected_rows, paged_rows = list_row_keys(inventory_client.call_tool(tool, **filters, limit=500)), []
        for page in inventory_client.iterate_pages(tool, **filters, limit=limit):
            assert page["count"] == len(page["items"]) and (page["count"] == limit or not page["truncated"])
            if not paged_rows:
                inventory_client.upsert_records(items=[build_item(f"new{index}", name="Bolt")])
            paged_rows += list_row_keys(page)
        assert expected_rows and len(set(paged_rows)) == len(paged_rows)
        assert [row for row in paged_rows if row[0] != f"new{index}"] == expected_rows


def test_search_is_correct_beyond_prefetch_limit_and_scan_window(inventory_client, tmp_path):
    rows = [
        f"{'Rare' if number in (5, 4100) else 'Plain'} thing {number},Hall / Bin {number % 2},1"
        for number in range(4200)
    ]
    (tmp_path / "many.csv").write_text("\n".join(["name,location,quantity", *rows]))
    inventory_client.run_command("import", tmp_path / "many.csv")
    assert (
        inventory_client.find_keys("rare")
        == inventory_client.find_keys("rare", location_key="hall")
        == ["rare-thing-5", "rare-thing-4100"]
    )
    assert inventory_client.find_keys("rare", location_key="hall-bin-0") == ["rare-thing-4100"]
    pages = inventory_client.iterate_pages(
        "find_inventory", query="thing", location_key="hall-bin-1", limit=500
    )
    assert [int(row["name"].split()[-1]) for page in pages for row in page["items"]] == list(
        range(1, 4200, 2)
    )
