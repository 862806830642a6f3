import anyio
import httpx
import pytest

from my_service.kit.upstream.reply import Reply


class AlwaysReady(httpx.AsyncByteStream):
    def __aiter__(self):
        return self

    async def __anext__(self):
        return b" "


@pytest.mark.anyio
async def test_a_read_that_never_has_to_wait_is_still_cancelled():
    response = httpx.Response(200, stream=AlwaysReady())
    reply = Reply(response, name="fast", max_bytes=1000, scrub=str, idle=None)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await reply.read()
    assert scope.cancelled_caught
