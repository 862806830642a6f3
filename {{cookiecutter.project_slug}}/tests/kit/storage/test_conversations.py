import threading
from concurrent.futures import ThreadPoolExecutor

from my_service.demo import model
from my_service.demo.server import Call

from ..agent.chat import search, tools_then_report
from ..agent.dialects import speaking
from ..support.events import ending
from ..support.service import raw_request
from ..support.upstream import answer_with, in_turn, wait_for_calls
from ..support.waiting import eventually
from .api import body, messages, new_conversation, start_run


def roles(history):
    return [message["role"] for message in history]


def test_a_conversation_continues_with_its_tool_calls(start, upstream):
    upstream.scripts[model.PATH] = tools_then_report(search("docs"), search("news"))
    service, awkward = start(), "a\x00'; DROP TABLE turns; --😀"
    conversation = new_conversation(service)
    assert service.post("/v1/chat", json=body(awkward, conversation)).json()["text"] == "ok"
    first_turn = upstream.calls_to(model.PATH)[-1].json["messages"][1:]
    assert roles(first_turn) == ["user", "assistant", "tool", "tool"]
    stored = [*first_turn, {"role": "assistant", "content": "ok"}]
    # A model is sent null where a step has no text.
    assert messages(service, conversation) == [m | {"content": m["content"] or ""} for m in stored]

    assert ending(service.post("/v1/chat", json=body("b", conversation, stream=True))) == "done"
    assert upstream.calls_to(model.PATH)[2].json["messages"][1:-1] == stored
    assert service.get("/v1/conversations").json()["conversations"][0]["title"] == awkward


def test_list_pages_and_delete(start):
    service = start()
    created = [new_conversation(service) for _ in range(5)]
    assert service.delete(f"/v1/conversations/{created.pop(2)}").status_code == 204
    first = service.get("/v1/conversations?limit=2").json()
    second = service.get(f"/v1/conversations?limit=2&cursor={first['next']}").json()
    assert [each["id"] for each in first["conversations"] + second["conversations"]] == created[
        ::-1
    ]
    assert second["next"] is None
    for identifier in ("missing", "%00", "x" * 999):
        assert ending(service.get(f"/v1/conversations/{identifier}")) == "not_found"
    assert ending(service.post("/v1/chat", json=body("a", "\x00", stream=True))) == "not_found"


def test_a_cancelled_or_failed_turn_leaves_a_valid_history(start, upstream):
    upstream.scripts |= {model.PATH: tools_then_report(search("news")), "/news": Call.hang}
    service = start(max_attempts=1)
    conversation = new_conversation(service)
    with service.connect(raw_request("/v1/chat", body("left", conversation))):
        wait_for_calls(upstream, 1, "/news")
    upstream.scripts[model.PATH] = answer_with(400)
    assert ending(service.post("/v1/chat", json=body("failed", conversation))) == "upstream_error"
    upstream.scripts[model.PATH] = lambda call: model.say(call, "fine")
    assert ending(service.post("/v1/chat", json=body("third", conversation))) == "done"

    assert roles(upstream.calls[-1].json["messages"]) == ["system", "user"]
    kept = [(m["content"], m.get("unanswered")) for m in messages(service, conversation)]
    assert kept == [("left", True), ("failed", True), ("third", None), ("fine", None)]


def test_two_turns_never_interleave_even_across_replicas(start, upstream):
    go = threading.Event()
    upstream.scripts[model.PATH] = lambda call: (call.wait_for(go.is_set), model.say(call, "one"))
    first, second = start(), start()
    conversation = new_conversation(first)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(first.post, "/v1/chat", json=body("a", conversation))
        wait_for_calls(upstream, 1)
        for path in ("/v1/chat", "/v1/runs"):
            assert ending(second.post(path, json=body("b", conversation))) == "conflict"
        go.set()
        assert ending(reply.result()) == "done"
    assert [message["content"] for message in messages(second, conversation)] == ["a", "one"]


def test_a_crash_does_not_leave_a_conversation_busy(start, upstream):
    upstream.scripts[model.PATH] = Call.hang
    doomed, survivor = start(replica_timeout=1), start(replica_timeout=1)
    conversation = new_conversation(doomed)
    with doomed.connect(raw_request("/v1/chat", body("a", conversation))):
        wait_for_calls(upstream, 1)
        doomed.kill()
    upstream.scripts[model.PATH] = lambda call: model.say(call, "fine")
    eventually(lambda: ending(survivor.post("/v1/chat", json=body("b", conversation))) == "done")


def test_a_system_message_in_each_turn_is_sent_once(start, upstream):
    service = start()
    turn = body("Hi", new_conversation(service))
    turn["messages"].insert(0, {"role": "system", "content": "Be brief."})
    for _ in range(2):
        service.post("/v1/chat", json=turn)
    sent = upstream.calls[-1].json["messages"]
    assert roles(sent) == ["system", "user", "assistant", "user"]
    assert sent[0]["content"].count("Be brief.") == 1


def test_a_conversation_has_a_size_limit_that_counts_failed_turns(start, upstream):
    upstream.scripts[model.PATH] = in_turn(answer_with(400), upstream.scripts[model.PATH])
    service = start(max_body_bytes=5000)
    conversation = new_conversation(service)
    endings = [ending(service.post("/v1/chat", json=body("x" * 2000, conversation))) for _ in "abc"]
    assert endings == ["upstream_error", "done", "body_too_large"]
    assert ending(service.post("/v1/chat", json=body("short", conversation))) == "done"


def test_one_key_cannot_see_anothers_data(start):
    service = start(api_keys="a,b")
    a, b = ({"headers": {"authorization": f"Bearer {key}", "idempotency-key": "k"}} for key in "ab")
    identifier = new_conversation(service, **a)
    conversation, run = f"/v1/conversations/{identifier}", start_run(service, **a)
    for response in (
        service.get(conversation, **b),
        service.delete(conversation, **b),
        service.post("/v1/chat", json=body("x", identifier), **b),
        service.post("/v1/runs", json=body("x", identifier), **b),
        service.get(run, **b),
        service.get(f"{run}/events", **b),
        service.delete(run, **b),
    ):
        assert (response.status_code, ending(response)) == (404, "not_found")
    assert service.get("/v1/conversations", **b).json()["conversations"] == []
    assert start_run(service, **b) != run
    assert service.get(conversation, **a).json()["messages"] == []


def test_what_a_provider_attached_is_stored_with_a_turn_and_with_a_run(serve, upstream):
    upstream.scripts[model.PATH] = speaking("OpenRouter")
    service = serve()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "A picture"}]}]
    for first in ("/v1/chat", "/v1/runs"):
        identifier = service.post("/v1/conversations").json()["id"]
        body = {"messages": messages, "conversation_id": identifier}
        if run := service.post(first, json=body).json().get("id"):
            service.get(f"/v1/runs/{run}/events")
        assert service.post("/v1/chat", json=body).json()["text"] == "ok"
        assert "provider_state" not in service.get(f"/v1/conversations/{identifier}").text
    assert len(upstream.calls_to("/docs")) == 2
    assert service.get("/v1/conversations").json()["conversations"][0]["title"] == "A picture"
