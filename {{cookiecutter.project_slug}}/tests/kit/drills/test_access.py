from ..support.events import ending
from ..support.service import raw_request
from ..support.waiting import eventually, takes

SEARCH = "/v1/search?q=x"


def test_with_keys_every_route_but_the_public_ones_needs_one(serve, upstream):
    service = serve(api_keys="first-key, second-key")
    for value in ("", "Bearer", "Bearer first", "Basic first-key", "Bearer first-key,second-key"):
        response = service.get(SEARCH, headers={"authorization": value})
        assert (ending(response), response.headers["www-authenticate"]) == (
            "unauthorized",
            "Bearer",
        )
    for path in ("/%761/search?q=x", "/v1/added-later", "/docs/../v1/search?q=x"):
        with service.connect(raw_request(path)) as client:
            assert client.recv(4096).startswith(b"HTTP/1.1 401")
    assert not upstream.calls
    headers = {"authorization": "bearer second-key", "host": "api.example"}
    assert service.get(SEARCH, headers=headers).status_code == 200
    assert service.get("/readyz").status_code == 200


def test_the_key_is_checked_before_the_body_arrives(serve):
    service = serve(api_keys="key")
    with takes(0), service.connect(raw_request("/v1/x", {}, content_length=1_000_000)) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 401")


def test_without_keys_only_this_machine_and_this_site_can_start_work(serve, upstream):
    service = serve()
    for headers in (
        {"host": "rebound.example"},
        {"host": "127.0.0.1.rebound.example:8000"},
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ):
        assert ending(service.get(SEARCH, headers=headers)) == "forbidden"
    assert not upstream.calls
    for headers in ({"host": "[::1]:80"}, {"origin": service.url}, {"sec-fetch-site": "none"}):
        assert service.get(SEARCH, headers=headers).status_code == 200


def test_auth_none_serves_any_host_name(serve):
    assert serve(auth="none").get(SEARCH, headers={"host": "api.example"}).status_code == 200


def test_secrets_reach_neither_logs_nor_replies(serve, upstream):
    upstream.scripts["/news"] = lambda call: call.reply([call.target, call.headers], 400)
    url = upstream.url.replace("//", "//user:url-password@") + "/news?token=url-token"
    service = serve(sources={"news": url}, api_keys="api-key", log_level="debug")
    headers = {"authorization": "Bearer api-key"}
    response = service.get("/v1/search?q=private+question", headers=headers)
    eventually(lambda: service.lines("request"))
    [call] = upstream.calls
    assert call.headers["authorization"] == "Basic dXNlcjp1cmwtcGFzc3dvcmQ="
    assert call.query == {"token": "url-token", "q": "private question"}
    assert service.lines("news answered 400")[0]["reason"]
    for secret in ("url-password", "dXNlcjp1", "url-token", "api-key", "private"):
        assert secret not in service.log + response.text
