"""The 50 tools that every Python MCP server in the comparisons serves."""


def add_tools(server):
    async def echo_text(text: str) -> str:
        """Return the text."""
        return text

    async def search_records(query: str, limit: int = 10, archived: bool = False) -> str:
        """Search the records of one kind, newest first."""
        return query

    functions = {"echo": echo_text} | {f"search_{index}": search_records for index in range(49)}
    for name, function in functions.items():
        server.tool(name=name, annotations={"readOnlyHint": True})(function)
    return server
