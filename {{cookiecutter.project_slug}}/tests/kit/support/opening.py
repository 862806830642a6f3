from ..fixture import app


def opening_too(open_more):
    """The fixture app's `open_resources`, followed by `await open_more(runtime)`."""
    open_resources = app.open_resources

    async def open_both(runtime):
        resources = await open_resources(runtime)
        await open_more(runtime)
        return resources

    return open_both
