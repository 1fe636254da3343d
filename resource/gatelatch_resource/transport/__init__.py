"""HTTP: the MCP endpoint, JSON-RPC framing, origin validation and the reverse proxy."""
