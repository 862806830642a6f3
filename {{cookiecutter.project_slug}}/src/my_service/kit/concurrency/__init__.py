"""The pattern kit. It needs only anyio, and behaves the same on asyncio and trio."""
