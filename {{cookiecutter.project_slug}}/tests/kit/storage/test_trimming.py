"""A conversation goes on after it has outgrown the model."""

from my_service.demo import model
from my_service.kit.storage.conversations import continued

from ..agent.chat import search, tools_then_report
from ..agent.strict import objection_to
from ..support.events import read_events
from .api import body, finished, messages, new_conversation, start_run


def test_the_oldest_whole_turns_are_left_out_and_the_client_is_told(serve, upstream):
    def small_model(call):
        if len(call.json["messages"]) > 9 or len(call.body) > 20_000:
            call.reply({"error": {"code": "context_length_exceeded"}}, 400)
        else:
            tools_then_report(search("docs"))(call)

    upstream.scripts[model.PATH] = small_model
    service = serve()
    conversation = new_conversation(service)
    replies = [service.post("/v1/chat", json=body(f"Q{n}", conversation)).json() for n in range(3)]
    assert [(each["text"], "trimmed" in each) for each in replies[:2]] == [("ok", False)] * 2
    assert replies[2]["trimmed"] in (4, 8)

    events = dict(read_events(service.post("/v1/chat", json=body("Q", conversation, stream=True))))
    assert events["trimmed"]["messages"] == events["done"]["trimmed"] >= 8
    assert finished(service, start_run(service, "Last", conversation))["trimmed"] >= 12
    assert not any(objection_to(call.json["messages"]) for call in upstream.calls_to(model.PATH))
    assert len(messages(service, conversation)) == 20
    assert len(upstream.calls_to("/docs")) == 5

    too_long = service.post("/v1/chat", json=body("x" * 30_000, conversation))
    assert too_long.json()["code"] == "context_too_long"
    assert service.post("/v1/chat", json=body("Next", conversation)).json()["text"] == "ok"


def test_the_setting_trims_for_a_server_that_would_cut_silently(serve, upstream):
    upstream.scripts[model.PATH] = lambda call: model.say(call, "ok")
    service = serve(max_history_chars=250)
    conversation = new_conversation(service)
    for letter in "abc":
        service.post("/v1/chat", json=body(letter * 100, conversation))
    sent = upstream.calls[-1].json["messages"]
    assert [each["content"][0] for each in sent] == ["H", "b", "o", "c"]


def test_system_messages_that_change_on_every_turn_do_not_pile_up():
    turns = [{"role": "system", "content": f"{n:03}" * 1000} for n in range(100)]
    assert continued(turns[:-1], turns[-1:]) == [turns[0], *turns[-3:]]
