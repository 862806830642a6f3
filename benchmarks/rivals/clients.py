"""The clients that both agent rivals use. httpx2 is what the openai SDK itself depends on."""

import httpx2
from openai import AsyncOpenAI

from .common import MODEL_URL, POOL, SOURCES

_limits = httpx2.Limits(max_connections=POOL, max_keepalive_connections=POOL)
_sources = httpx2.AsyncClient(limits=_limits, timeout=60)
openai = AsyncOpenAI(
    base_url=MODEL_URL, api_key="none", http_client=httpx2.AsyncClient(limits=_limits, timeout=120)
)


async def search(source: str, query: str) -> str:
    """Search one source."""
    response = await _sources.get(SOURCES[source], params={"q": query})
    return response.raise_for_status().text
