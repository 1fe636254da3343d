"""Resources: the MCP endpoints that are the audiences of tokens and agent keys."""
