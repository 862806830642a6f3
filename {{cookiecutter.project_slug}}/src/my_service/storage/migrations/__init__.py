"""This service's own migrations. They run at start-up, after the kit's."""

from pathlib import Path

VERSIONS = Path(__file__).with_name("versions")
