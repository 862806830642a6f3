"""A tool that only the demo has, to show a run that waits for a person."""

import anyio

from ..agent.tools import Context


async def demo_refund(context: Context, order: str) -> str:
    """Pretend to refund an order."""
    for stage in ("Finding the payment", "Sending the money back"):
        await context.progress(stage)
        await anyio.sleep(0.4)
    return f"Order {order} is refunded."
