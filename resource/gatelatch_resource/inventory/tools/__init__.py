"""The handlers of the tools, resources and prompts, which `app.py` registers.

Their docstrings and parameter names, and the function names of the tools, are published to MCP clients.
"""
