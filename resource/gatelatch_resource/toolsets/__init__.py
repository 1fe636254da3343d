"""Sources of tools: a Python `MCPServer`, an OpenAPI document, or a proxied MCP server."""
