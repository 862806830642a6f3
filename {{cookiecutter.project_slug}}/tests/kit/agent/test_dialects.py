"""The ways in which model servers differ. `recorded/` holds raw replies of llama.cpp."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies

from my_service.demo.model import delta, frame
from my_service.kit.agent.contract import Turn, Usage
from my_service.kit.agent.model import Model
from my_service.kit.upstream.errors import UpstreamError

from ..support.sweep import Leases, run_virtually
from ..support.upstream import fake_upstream

DONE = b"data: [DONE]\n\n"


def read(*pieces, history=()):
    events = []

    async def emit(event):
        events.append(event)

    async def main():
        upstream = fake_upstream(Leases(), lambda request: filter(None, pieces))
        return await Model(upstream, "m", list)(Turn(list(history)), emit)

    return run_virtually(main, "asyncio"), events


def recorded(name):
    return (Path(__file__).with_name("recorded") / f"{name}.sse").read_bytes()


def part(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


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
    step, _ = read(*pieces, history=[{"role": "tool", "tool_call_id": "1"}])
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
