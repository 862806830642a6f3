"""Copied into a generated project that has the JWT recipe."""

import time

import jwt
from acme_agent import tokens
from cryptography.hazmat.primitives.asymmetric import ec

from .kit.support.upstream import answer_with

KEYS = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new", "forged")}


def publish(upstream, *names):
    to_jwk = jwt.get_algorithm_by_name("ES256").to_jwk
    keys = [to_jwk(KEYS[name].public_key(), as_dict=True) | {"kid": name} for name in names]
    upstream.scripts["/jwks"] = lambda call: call.reply({"keys": keys})


def bearer(kid="old", key=None, algorithm="ES256", **changes):
    claims = {"sub": "1", "iss": "practice", "aud": "practice", "exp": time.time() + 60} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    key = None if algorithm == "none" else jwt.Key.load(key or KEYS[kid], algorithm)
    return {"authorization": f"Bearer {jwt.encode(claims, key, algorithm, {'kid': kid})}"}


def test_only_a_valid_token_opens_a_route_that_is_not_public(client, upstream):
    publish(upstream, "old")
    assert client.get("/v1/me", headers=bearer()).json() == "user 1"
    assert client.get("/v1/prices").status_code == client.get("/healthz").status_code == 200
    for headers in (
        {},
        {"authorization": "Bearer nonsense"},
        bearer(exp=1),
        bearer(exp=None),
        bearer(aud="another"),
        bearer(iss="another"),
        bearer(key=KEYS["forged"]),
        bearer("forged"),
        bearer(algorithm="none"),
        bearer(key="s" * 32, algorithm="HS256"),
    ):
        assert client.get("/v1/search?q=x", headers=headers).status_code == 401
    assert [call.path for call in upstream.calls] == ["/jwks"]


def test_keys_rotate_and_outlast_an_outage(client, upstream, monkeypatch):
    def status(name):
        return client.get("/v1/me", headers=bearer(name)).status_code

    monkeypatch.setattr(tokens, "ASK_AGAIN_AFTER", 0)
    monkeypatch.setattr(tokens, "KEEP_FOR", 0)
    assert status("old") == 503
    publish(upstream, "old")
    assert (status("old"), status("new")) == (200, 401)
    publish(upstream, "new")
    assert (status("old"), status("new")) == (401, 200)
    upstream.scripts["/jwks"] = answer_with(400)
    assert status("new") == 200
