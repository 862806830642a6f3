import json


def read_events(response):
    """Yield (name, data) from an SSE response. A heartbeat is (":", None)."""
    rest = b""
    for chunk in response.iter_bytes():
        *frames, rest = (rest + chunk).split(b"\n\n")
        for frame in frames:
            if frame.startswith(b":"):
                yield ":", None
            else:
                *_, name, data = frame.split(b"\n")
                yield (
                    name.removeprefix(b"event: ").decode(),
                    json.loads(data.removeprefix(b"data: ")),
                )
    assert rest == b""


def ending(response):
    """How a reply ended: `done`, or a problem's code, whether sent as a status or as an event."""
    if response.status_code >= 400:
        assert response.headers["content-type"] == "application/problem+json"
        assert response.json()["request_id"] == response.headers["x-request-id"]
        return response.json()["code"]
    if not response.headers["content-type"].startswith("text/event-stream"):
        return "done"
    *others, (name, data) = read_events(response)
    assert name in ("done", "error")
    assert not {"done", "error"} & {name for name, _ in others}
    return data["code"] if name == "error" else name
