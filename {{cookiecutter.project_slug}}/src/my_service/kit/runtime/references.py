"""Expand references to environment variables in a configuration file.

python-dotenv's own expansion turns an unset variable into empty text, and an empty
APP_API_KEYS means "no keys".
"""

import re
from collections.abc import Mapping

_REFERENCE = re.compile(
    r"""
    \$\$\{                                                # An escape: it stands for "${".
    | \$\{ (?:env:)? (?P<name>[A-Za-z_]\w*)
        (?: :- (?P<default> (?: [^{}] | \{[^{}]*\} )* ) )?    # It may hold another reference.
      \}
    | \$\{                                                # Any other form is a mistake.
    """,
    re.VERBOSE,
)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace `${A}`, `${env:A}` and `${A:-default}`. An empty variable counts as unset.

    Raises `ValueError` for an unset variable or another form. The message never quotes `text`.
    """

    def replace(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if found["name"] is None:
            raise ValueError("a reference must be ${NAME} or ${NAME:-default}; write $${ for ${")
        if value := variables.get(found["name"]):
            return value
        if found["default"] is None:
            raise ValueError(f"it refers to {found['name']}, which is not set or is empty")
        return expand(found["default"], variables)

    return _REFERENCE.sub(replace, text)
