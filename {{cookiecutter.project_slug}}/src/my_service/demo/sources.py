"""Scripted sources. A word in the query makes them misbehave."""

from .server import Call

NAMES = ("docs", "news", "wiki")


def source(call: Call) -> None:
    name, query = call.path.rpartition("/")[2], call.query.get("q", "")
    words = query.lower().split()
    if name != "news":
        if "fail" in words:  # One source fails while the others hang.
            call.hang()
    elif "fail" in words or "broken" in words:
        call.reply({"error": "scripted failure"}, 500)
        return
    elif "slow" in words:
        call.hang()
    elif "drip" in words:
        call.drip()
    elif "cut" in words:
        call.start()
        call.cut()
    call.pause(0.15 * (1 + NAMES.index(name)))
    call.reply({"hits": [f"What {name} says about {query}"]})
