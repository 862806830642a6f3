"""The default transport: HTTP/1.1 on anyio's sockets and TLS, parsed by llhttp.

It knows nothing of budgets, retries or size limits, and any other httpx transport can stand in.
httpx's own loses a slot of its pool for good when a queued request is cancelled
(encode/httpcore#1093), and takes several times the CPU.
"""
