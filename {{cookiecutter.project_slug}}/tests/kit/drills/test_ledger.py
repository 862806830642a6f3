"""The ledger drill through a POST route. `make soak` runs a long one."""

from typing import Annotated

from fastapi import Body

from ..fixture.routes import Sources, router
from ..support.ledger import Ledger


def add_checkout():
    @router.post("/checkout")
    async def checkout(sources: Sources, number: Annotated[int, Body()]):
        await sources["docs"].post_json("charge", number)
        await sources["docs"].post_json("order", number)


def test_every_charge_of_a_route_has_one_order(serve, upstream):
    orders = []
    upstream.scripts["/docs/order"] = lambda call: (orders.append(call.json), call.reply({}))
    ledger = Ledger(upstream, lambda: serve(add_checkout, drain_timeout=20))
    ledger.run(lambda number, generator: ledger.post("/checkout", number, number, generator))
    ledger.stop()
    ledger.assert_balanced(orders)
    assert sorted(orders) == sorted(ledger.charges)
    assert any(line.get("client_left") for line in ledger.lines("request"))
