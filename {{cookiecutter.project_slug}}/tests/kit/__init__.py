"""The kit's proof, against a fixture app of its own. Nobody needs to edit it."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.support")
