"""The ways in which model servers differ. `recorded/` holds raw replies of llama.cpp."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from my_service.demo.model import delta, frame
from my_service.kit.agent.contract import Turn, Usage
from my_service.kit.agent.deltas import Assembler
from my_service.kit.agent.model import Model
from my_service.kit.agent.models.chat_api import ChatApi
from my_service.kit.agent.models.history import mended
from my_service.kit.upstream.errors import UpstreamError

from ..support.sweep import Leases, run_virtually
from ..support.upstream import fake_upstream
from .strict import objection_to

SEARCH = {"function": {"name": "search"}}
DONE = b"data: [DONE]\n\n"


def read(*pieces, history=()):
    events = []

    async def emit(event):
        events.append(event)

    async def main():
        upstream = fake_upstream(Leases(), lambda request: filter(None, pieces))
        return await Model(ChatApi(upstream, "m"), lambda: [SEARCH])(Turn(list(history)), emit)

    return run_virtually(main, "asyncio"), events


def recorded(name):
    return (Path(__file__).with_name("recorded") / f"{name}.sse").read_bytes()


def part(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def asking(*identifiers, name="f", arguments="{}"):
    calls = [
        {"id": each, "function": {"name": name, "arguments": arguments}} for each in identifiers
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


A, B = '{"q": "a"}', '{"q": "b"}'
TWO_CALLS = {
    "no index": [part("f", A, id="1"), part("f", B[:4], id="2"), part(None, B[4:])],
    "index only at first": [part("f", A[:4], index=0), part(None, A[4:]), part("f", B, index=1)],
    "index always 0": [part("f", A, index=0, id="1"), part("f", B, index=0, id="2")],
    "empty ids": [part("f", A, index=0, id=""), part("f", B, index=1, id="")],
    "repeated ids": [part("f", A, index=0, id="1"), part("f", B, index=1, id="1")],
    "nothing but order": [part("f", ""), part(None, A), part("f", ""), part(None, B)],
    "same index and id": [part("f", A, index=0, id="1"), part("f", B, index=0, id="1")],
    "name in every delta": [
        part("f", A[:4], index=0),
        part("f", A[4:], index=0),
        part("f", B, index=1),
    ],
    "name again at the end": [
        part("f", A, index=0, id="1"),
        part("f", "", index=0, id="1"),
        part("f", B, index=1, id="2"),
    ],
    "arguments as objects": [
        part("f", {"q": "a"}, index="0", id=1),
        part("f", {"q": "b"}, index="1"),
    ],
    "the old function_call": [
        delta(function_call={"name": "f", "arguments": each}) for each in (A, B)
    ],
    "interleaved": [part("f", "", index=0), part("f", B, index=1), part(None, A, index=0)],
    "interleaved by id": [part("f", "", id="1"), part("f", B, id="2"), part(None, A, id="1")],
}


@pytest.mark.parametrize("reason", ["tool_calls", "stop"])
@pytest.mark.parametrize("dialect", TWO_CALLS)
def test_each_call_has_its_own_arguments_and_id(dialect, reason):
    step, _ = read(*TWO_CALLS[dialect], delta(reason))
    assert [(call.name, call.arguments) for call in step.tool_calls] == [("f", A), ("f", B)]
    assert len({call.id for call in step.tool_calls} - {""}) == 2


def test_empty_arguments_are_an_empty_object_and_ids_differ_from_earlier_steps():
    pieces = part("f", "", index=0, id="1"), part("g", None, index=0, id="1"), DONE
    step, _ = read(
        *pieces, history=[asking("1"), {"role": "tool", "tool_call_id": "1", "content": "x"}]
    )
    assert [(call.name, call.arguments) for call in step.tool_calls] == [("f", "{}"), ("g", "{}")]
    assert "1" not in {call.id for call in step.tool_calls}


def test_a_call_cut_by_length_never_runs():
    for stream in (part("f", A[:4]) + delta("length"), recorded("tool_calls_cut_by_length")):
        step, _ = read(stream)
        assert (step.tool_calls, step.finish_reason) == ([], "length")


@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "end_turn", "stop_sequence"])
def test_good_endings_get_openais_name(reason):
    assert read(delta(reason, content="a"))[0].finish_reason == "stop"


def test_a_closing_stop_does_not_undo_a_cut():
    step, _ = read(part("f", A), delta("length"), delta("stop"))
    assert (step.tool_calls, step.finish_reason) == ([], "length")


def test_recorded_streams():
    step, _ = read(recorded("plain"))
    assert (step.text, step.usage) == ("The capital of France is Paris.", Usage(37, 8, 45))
    [call] = read(recorded("tool_call"))[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    for name in ("tool_required_ignored", "after_tool_result"):
        chunks = [
            json.loads(line[6:]) for line in recorded(name).splitlines() if b"content" in line
        ]
        text = "".join(chunk["choices"][0]["delta"]["content"] or "" for chunk in chunks)
        assert read(recorded(name))[0].text == text != ""


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_never_part_of_the_answer(field):
    step, events = read(frame({}), delta(**{field: "hmm"}), delta("stop", content="yes"))
    assert events == [("reasoning", {"text": "hmm"}), ("token", {"text": "yes"})]
    assert step.text == "yes"


@pytest.mark.parametrize(
    "chunk",
    [
        b"data: {\n\n",
        frame([1]),
        delta(content=5),
        frame({"error": "x"}),
        frame({"object": "error", "message": "x"}),
        b'error: {"message": "x"}\n\n',
        delta("error"),
        part("f", A[:4]) + delta("abort"),
        *(
            part("f", A) + delta(reason)
            for reason in ("insufficient_system_resource", "aborted", "model_length", "brand_new")
        ),
    ],
)
def test_a_bad_chunk_is_an_upstream_error(chunk):
    with pytest.raises(UpstreamError):
        read(chunk, delta("stop"))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    tokens=strategies.lists(strategies.text("a \n\r\u2028\x85\ufeff😀:", min_size=1), max_size=5),
    newline=strategies.sampled_from([b"\n", b"\r\n", b"\r"]),
    prefix=strategies.sampled_from([b"", b"\xef\xbb\xbf", b": hi\n\n", b"event: x\nid: 1\n"]),
    field=strategies.sampled_from([b"data: {", b"data:{", b"data: {\ndata\n: hi\ndata:"]),
    cuts=strategies.lists(strategies.integers(0, 600)),
    bytewise=strategies.booleans(),
)
def test_any_legal_framing_split_anywhere(tokens, newline, prefix, field, cuts, bytewise):
    stream = prefix + b"".join(delta(content=token) for token in tokens) + delta("stop")
    stream = stream.replace(b"data: {", field).replace(b"\n", newline)
    edges = range(min(len(stream), 250)) if bytewise else [0, *sorted(cuts)]
    step, _ = read(*(stream[a:b] for a, b in zip(edges, [*edges[1:], None], strict=True)))
    assert step.text == "".join(tokens)


def escaped(text):
    return b'data: {"choices": [{"delta": {"content": "%b"}}]}\n\n' % text.encode()


THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]}
WHOLE = {
    "choices": [{"message": {"role": "assistant", "content": "Paris"}, "finish_reason": "stop"}]
}
PLAIN_MEANINGS = {
    "parts": (
        [delta(content=[{"type": "text", "text": "Par"}]), delta("stop", content="is")],
        "Paris",
    ),
    "thinking parts": (
        [delta(content=[THOUGHT]), delta("stop", content={"text": "Paris"})],
        "Paris",
    ),
    "a whole message": ([frame(WHOLE)], "Paris"),
    "no stream at all": (
        [b" " + json.dumps(WHOLE).encode()[:9], json.dumps(WHOLE).encode()[9:]],
        "Paris",
    ),
    "a split emoji": (
        [escaped(each) for each in (r"a\ud83d", r"\ude00", r"\ude00")] + [DONE],
        "a😀\ufffd",
    ),
    "odd fields": (
        [
            frame({"choices": None, "usage": {"prompt_tokens": "x"}}),
            delta("", content="Paris", tool_calls=None),
            DONE,
        ],
        "Paris",
    ),
}


@pytest.mark.parametrize("shape", PLAIN_MEANINGS)
def test_any_shape_whose_meaning_is_plain_is_read(shape):
    pieces, text = PLAIN_MEANINGS[shape]
    step, events = read(*pieces)
    assert step.text == "".join(data["text"] for name, data in events if name == "token") == text


@pytest.mark.parametrize("names", [["sea", "rch"], ["s", "ear", "ch"], ["sea", "search"]])
def test_a_name_may_come_in_pieces(names):
    step, _ = read(*(part(name, index=0) for name in names), part(None, A, index=0), DONE)
    assert [(call.name, call.arguments) for call in step.tool_calls] == [("search", A)]


def test_the_log_says_why_a_chunk_was_refused_without_quoting_it():
    with pytest.raises(UpstreamError) as caught:
        read(delta(content=123456))
    assert caught.value.reason == "`content` is a int"


ROLES = strategies.sampled_from(["system", "user", "assistant"])
TEXTS = strategies.sampled_from(["", " ", "a", "b"])
IDS = strategies.sampled_from("123")


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    strategies.lists(
        strategies.fixed_dictionaries({"role": ROLES, "content": TEXTS})
        | strategies.fixed_dictionaries(
            {"role": strategies.just("tool"), "tool_call_id": IDS, "content": TEXTS}
        )
        | strategies.builds(
            lambda ids, name, arguments: asking(*ids, name=name, arguments=arguments),
            strategies.lists(IDS, unique=True),
            strategies.sampled_from(["f", "", "a b"]),
            strategies.sampled_from(["{}", "", "[1]", '{"a']),
        ),
        max_size=8,
    )
)
def test_any_history_is_mended_for_a_strict_server(messages):
    assert objection_to(mended(messages)) is None
    assert mended(mended(messages)) == mended(messages)


def test_a_call_that_is_sent_again_is_one_call_and_a_placeholder_gives_way():
    whole = part("f", A, index=0, id="1")
    for pieces in (
        [whole, whole],
        [part("f", A[:3], index=0, id="1"), part(None, A[3:], index=0), whole],
        [part("f", "{}", index=0, id="1"), part(None, A, index=0)],
    ):
        step, _ = read(*pieces, delta("tool_calls"))
        assert [call.arguments for call in step.tool_calls] == [A]


def test_every_result_finds_its_call_however_the_ids_and_the_order_are():
    def result(identifier, content):
        return {"role": "tool", "tool_call_id": identifier, "content": content}

    history = [
        {"role": "user", "content": "a", "name": "Ann Lee"},
        {"role": "user", "content": "b"},
    ]
    history += [asking("a", name="x.y"), asking("b", "b", ""), result("a", "1"), result("b", "2")]
    history += [result("b", "3"), result("", "4"), asking("a"), result("a", "5")]
    sent = mended(history)
    assert objection_to(sent) is None
    assert [each["content"] for each in sent if each["role"] == "tool"] == [*"12345"]
    assert sent[0] == {"role": "user", "content": "Ann_Lee:\n\na\n\nb"}


def test_text_that_arrives_together_is_one_event_of_each_kind_in_order():
    assembler, events = Assembler(), []
    for each in [{"reasoning": "a"}, {"reasoning": "b"}, *[{"content": "c" * 3000}] * 3]:
        assembler.feed(json.dumps({"choices": [{"delta": each}]}).encode(), events)
    assert [(name, data["text"]) for name, data in events] == [
        ("reasoning", "ab"),
        ("token", "c" * 6000),
        ("token", "c" * 3000),
    ]
