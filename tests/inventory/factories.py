"""Record factories, and a small inventory built from them."""

MEMBER_NAME = "test-service"


def build_location(key, parent_key=None, **fields):
    return {"key": key, "name": key.title(), "parent_key": parent_key} | fields


def build_item(key, **fields):
    return {"key": key, "name": key.title()} | fields


def build_holding(item_key, location_key, quantity, **fields):
    return {"item_key": item_key, "location_key": location_key, "quantity": quantity} | fields


def build_price(amount, currency="EUR"):
    return {"amount": amount, "currency": currency}


SAMPLE_RECORDS = {
    "locations": [build_location("shelf", "garage"), build_location("garage"), build_location("kitchen")],
    "location_relations": [
        {"from_location_key": "garage", "relation": "next_to", "to_location_key": "kitchen"}
    ],
    "items": [
        build_item("hammer", category="Tools", tracking="discrete", price=build_price("18.50")),
        build_item("rice", category="Food", unit="kg", tracking="measured", minimum_quantity="2"),
    ],
    "holdings": [
        build_holding("hammer", "shelf", "2"),
        build_holding("hammer", "kitchen", "1"),
        build_holding("rice", "kitchen", "0.3"),
    ],
}
SAMPLE_QUANTITIES = {("hammer", "kitchen"): "1", ("hammer", "shelf"): "2", ("rice", "kitchen"): "0.3"}
