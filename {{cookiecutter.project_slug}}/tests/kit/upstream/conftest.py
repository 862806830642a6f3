import pytest

from my_service.kit import Policy, open_upstream


@pytest.fixture
def opened(upstream):
    """`async with opened(Policy(...), **options) as client`, for the practice upstream."""
    return lambda policy=None, **options: open_upstream(
        "shop", upstream.url, policy or Policy(), **options
    )
