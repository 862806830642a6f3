"""The agent's side of the ledger drill. Each question is an operation's number."""

import random
from collections import Counter

from my_service.demo import model

from ..fixture.tools import Context, tool


def add_charge():
    @tool()
    async def charge(context: Context, number: int):
        """Charge a card."""
        headers = {"idempotency-key": context.idempotency_key}
        return await context.sources["docs"].post_json("charge", number, headers=headers)


def question(number, **more):
    return {"messages": [{"role": "user", "content": str(number)}], **more}


def unreliable_model():
    """Charges, then answers. One call in ten fails, before or after the charge."""
    calls = Counter()

    def script(call):
        number = int(call.json["messages"][1]["content"])
        calls[number] += 1
        if random.Random(f"{number} {calls[number]}").random() < 0.1:
            call.reply({}, 400)
        elif model.tool_results(call):
            model.say(call, "charged")
        else:
            model.ask_for(call, [("charge", {"number": number})])

    return script
