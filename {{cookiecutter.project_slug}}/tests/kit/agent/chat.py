"""Helpers for the agent's tests."""

from my_service.demo import model

from ..support.events import read_events

QUESTION = {"messages": [{"role": "user", "content": "a private question"}]}
STREAMED = QUESTION | {"stream": True}


def tools_then_report(*tools):
    """A model that calls these tools, then says "ok". Read their results with `results`."""

    def script(call):
        model.say(call, "ok") if model.tool_results(call) else model.ask_for(call, tools)

    return script


def results(upstream):
    return model.tool_results(upstream.calls_to(model.PATH)[-1])


def search(source):
    return "search", {"source": source, "query": "x"}


def text_of(response):
    return "".join(data["text"] for name, data in read_events(response) if name == "token")


def one_token_then(script):
    return lambda call: (model.begin(call), call.write(model.delta(content="one")), script(call))
