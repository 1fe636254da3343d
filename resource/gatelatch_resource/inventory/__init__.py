"""The bundled inventory: an SDK `MCPServer` that imports nothing of Gatelatch but the toolkit."""

from gatelatch_resource.inventory.app import server

__all__ = ["server"]
