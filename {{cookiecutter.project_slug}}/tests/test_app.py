def test_it_starts_in_this_process(client):
    assert client.get("/readyz").json() == {"status": "ok"}
    assert client.get("/nowhere").json()["code"] == "not_found"


# [agent:start]
def test_the_agent_answers(client):
    reply = client.post("/v1/chat", json={"messages": [{"role": "user", "content": "Hi"}]})
    assert reply.json()["text"].startswith("I am a scripted model")


# [agent:end]
def test_it_is_closed_to_callers_without_a_key_and_stops_on_sigterm(serve):
    service = serve(api_keys="key")
    assert service.get("/v1/anything").status_code == 401
    service.signal()
    assert service.wait() == 0
