"""Behind a real nginx that ends TLS, under a prefix."""

import ssl

import httpx
import pytest
import trustme
from fastapi import Request, WebSocket
from websockets.sync.client import connect

from ..fixture.routes import router
from ..support.nginx import needs_nginx, nginx

PROXY = """
ssl_certificate server.pem; ssl_certificate_key server.pem;
location /api/ {
    proxy_pass http://replicasSLASH;
    proxy_http_version 1.1;
    proxy_bind 127.0.0.2;
    proxy_set_header Host $http_host;
    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    proxy_set_header X-Forwarded-Proto $scheme;
    proxy_set_header Upgrade $http_upgrade;
    proxy_set_header Connection $http_connection;
}
"""


def add_routes():
    @router.get("/where")
    async def where(request: Request):
        return request.client.host, str(request.url_for("where"))

    @router.websocket("/where")
    async def where_from(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(str(websocket.url))


@needs_nginx
@pytest.mark.parametrize(("slash", "trusted"), [("/", True), ("", True), ("/", False)])
def test_the_app_sees_what_the_client_sent_and_no_redirect_drops_to_http(
    serve, tmp_path, slash, trusted
):
    authority, tls = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(tls)
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pem.write_to_path(str(tmp_path / "server.pem"))
    settings = {"root_path": "api/", "trusted_proxies": "127.0.0.2" * trusted}
    service = serve(add_routes, api_keys="key", **settings)
    headers = {"authorization": "Bearer key", "x-forwarded-for": "192.0.2.1"}
    with (
        nginx(tmp_path, [service], PROXY.replace("SLASH", slash)) as (url, _),
        httpx.Client(base_url=f"{url}/api", verify=tls, trust_env=False) as client,
    ):
        assert client.get("/healthz").status_code == 200
        assert "url: '/api/openapi.json'" in client.get("/docs").text
        assert client.get("/where").status_code == 401
        reply = client.get("/where/", headers=headers, follow_redirects=True)
        assert reply.url == f"{url}/api/where"
        if trusted:
            assert reply.json() == ["127.0.0.1", reply.url]
            address = f"{url.replace('http', 'ws')}/api/where"
            with connect(
                address, ssl=tls, additional_headers=headers, origin=url, proxy=None
            ) as ws:
                assert ws.recv() == address
        else:
            assert reply.json()[0] == "127.0.0.2"
