"""The JSON format: one list per collection, with one record per line."""

from collections.abc import Iterator

from pydantic_core import from_json, to_json

from gatelatch_resource.inventory.import_export.records import RECORD_MODELS, RawRecords, export_records
from gatelatch_resource.inventory.repository import InventoryRepository
from gatelatch_resource.toolkit import UserError

_FORMAT_ID = "gatelatch-inventory/1"


def write_json(repository: InventoryRepository, *, include_history: bool) -> Iterator[str]:
    yield f'{{"format": "{_FORMAT_ID}"'
    for collection in RECORD_MODELS:
        if include_history or collection != "events":
            yield f',\n"{collection}": ['
            for index, record in enumerate(export_records(repository, collection)):
                yield (",\n  " if index else "\n  ") + to_json(record).decode()
            yield "\n]"
    yield "}\n"


def read_json(text: str) -> RawRecords:
    try:
        document = from_json(text)
    except ValueError as error:
        raise UserError(f"The file is not JSON: {error}.") from None
    if not isinstance(document, dict) or document.pop("format", _FORMAT_ID) != _FORMAT_ID:
        raise UserError(f"Expected an object in the format {_FORMAT_ID}, as `inventory export` writes it.")
    for collection, records in document.items():
        if collection not in RECORD_MODELS or not isinstance(records, list):
            raise UserError(f"{collection!r} is not one of the lists {', '.join(RECORD_MODELS)}.")
    return {
        collection: [(f"{collection}[{index}]", record) for index, record in enumerate(records)]
        for collection, records in document.items()
    }
