"""Copied into a generated project that has the OAuth2, mutual TLS and SDK recipes."""

import itertools
import ssl
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trustme
from acme_agent.demo.server import Call, PracticeUpstream
from acme_agent.kit import UpstreamError, fan_out, fan_out_settled
from openai import InternalServerError

from .kit.support.service import raw_request
from .kit.support.upstream import answer_with, assert_released, in_turn, wait_for_calls


@pytest.fixture
def backend():
    return "asyncio"


@pytest.fixture
def valid(upstream):
    """The tokens that the CRM accepts."""
    numbers, valid = itertools.count(), set()

    def issue(call):
        call.pause(0.1)
        valid.add(token := f"token-{next(numbers)}")
        call.reply({"access_token": token, "expires_in": 60})

    def contacts(call):
        call.reply([], 200 if call.headers["authorization"][7:] in valid else 401)

    upstream.scripts |= {"/token": issue, "/crm/contacts": contacts}
    return valid


def test_many_waiting_calls_share_one_token_and_one_renewal(serve, upstream, valid):
    service = serve(max_connections=2)
    for fetches in (1, 2):
        valid.clear()
        with ThreadPoolExecutor(20) as pool:
            assert [r.json() for r in pool.map(service.get, ["/v1/contacts"] * 20)] == [[]] * 20
        assert len(upstream.calls_to("/token")) == fetches
    assert upstream.calls[0].body == b"grant_type=client_credentials&scope=contacts"


@pytest.mark.anyio
async def test_a_failed_fetch_is_shared_and_a_cancelled_one_taken_over(resources, upstream, valid):
    async def ask(patience):
        with anyio.move_on_after(patience):
            return await resources.crm.get_json("/contacts")

    scripts = answer_with(400), Call.hang, upstream.scripts["/token"]
    upstream.scripts["/token"] = in_turn(*scripts)
    errors = await fan_out_settled(ask, [9] * 5, limit=5)
    assert [type(error) for error in errors] == [UpstreamError] * 5
    assert await fan_out(ask, [0.5, 9, 9], limit=3) == [None, [], []]
    assert len(upstream.calls_to("/token")) == 3


def test_the_bank_gets_our_certificate(serve, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(tls)
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    ours = authority.issue_cert("acme.invalid").private_key_and_cert_chain_pem
    ours.write_to_path(certificate := str(tmp_path / "ours.pem"))
    scripts = lambda call: call.reply({"reason": "no funds"}, 409), answer_with(500)
    bank = PracticeUpstream({"/transfers": in_turn(*scripts)}, tls)
    with bank.running():
        service = serve(bank_url=bank.url, bank_ca=ca, bank_certificate=certificate)
        assert service.post("/v1/transfers?cents=5").json()["detail"] == "no funds"
        assert service.post("/v1/transfers?cents=5").json()["detail"] == "bank answered 500"
        assert serve(bank_url=bank.url, bank_ca=ca).post("/v1/transfers?cents=5").status_code == 502
    assert [call.body for call in bank.calls] == [b"cents=5"] * 2


def test_the_sdks_calls_are_timed_out_and_stopped(serve, upstream):
    vector = {"data": [{"embedding": [0.5]}]}
    scripts = lambda call: call.reply(vector), answer_with(503), Call.drip
    upstream.scripts["/openai/embeddings"] = in_turn(*scripts)
    service = serve(env={"ALLOW_BLOCKING_CALLS": "1"}, call_timeout=1)
    assert service.get("/v1/embedding?q=x").json() == [0.5]
    assert service.get("/v1/embedding?q=x").json()["detail"] == "openai answered 503"
    assert service.get("/v1/embedding?q=x").json()["detail"] == "openai timed out after 1 s"
    with service.connect(raw_request("/v1/embedding?q=x")):
        wait_for_calls(upstream, 4)
    assert_released(list(upstream.calls)[2:])
    assert len(upstream.calls) == 4


@pytest.mark.anyio
async def test_the_sdk_streams_and_its_attempts_do_not_multiply(resources, upstream):
    events = b'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\ndata: [DONE]\n\n'
    upstream.scripts["/openai/chat/completions"] = lambda call: call.reply(events)
    chunks = await resources.openai.chat.completions.create(model="m", messages=[], stream=True)
    assert [chunk.choices[0].delta.content async for chunk in chunks] == ["Hi"]
    upstream.scripts["/openai/models"] = answer_with(503)
    with pytest.raises(InternalServerError):
        await resources.openai.models.list()
    assert len(upstream.calls_to("/openai/models")) == 3


def test_respx_sees_the_calls_of_the_client_and_of_the_helpers(client, upstream, respx_mock):
    respx_mock.post(f"{upstream.url}/token").respond(json={"access_token": "t"})
    respx_mock.get(f"{upstream.url}/crm/contacts").respond(json=["mocked"])
    assert client.get("/v1/contacts").json() == ["mocked"]
    assert not upstream.calls
