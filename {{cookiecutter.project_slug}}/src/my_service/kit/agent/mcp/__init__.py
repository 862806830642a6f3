"""Tools from MCP servers. Needs the `mcp` extra, and is imported only if configured."""
