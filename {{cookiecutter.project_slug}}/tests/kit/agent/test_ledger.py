"""The ledger drill through chats. `make soak` runs a long one."""

from contextlib import suppress

import openai

from my_service.demo import model

from ..support.ledger import CHARGE_SECONDS, Ledger
from .charges import add_charge, question, unreliable_model


def test_no_chat_charges_twice_and_every_charge_is_logged(serve, upstream):
    upstream.scripts[model.PATH] = unreliable_model()
    ledger = Ledger(upstream, lambda: serve(add_charge, drain_timeout=20))

    def operate(number, generator):
        if generator.random() < 0.7:
            body = question(number, stream=generator.random() < 0.5)
            ledger.post("/v1/chat", body, number, generator)
            return
        # The SDK retries by itself: after an error, a timeout or a refused connection.
        timeout = generator.choice([20, generator.uniform(0.01, 3 * CHARGE_SECONDS)])
        client = sdk.with_options(base_url=f"{ledger.url}/v1", timeout=timeout)
        headers = generator.choice([{}, {"idempotency-key": str(number)}])
        with suppress(openai.APIError):
            client.chat.completions.create(model="any", extra_headers=headers, **question(number))
            ledger.confirmed.add(number)

    with openai.OpenAI(base_url=ledger.url, api_key="-") as sdk:
        ledger.run(operate)
    ledger.stop()
    logged = {line["idempotency_key"] for line in ledger.lines("tool") if line["outcome"] == "done"}
    ledger.assert_balanced(number for number, key in ledger.keys.items() if key in logged)
