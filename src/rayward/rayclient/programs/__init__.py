"""Programs that run on the Python of a Ray image. They are sent there as text."""

import pkgutil
from functools import cache


@cache
def read_program(name: str) -> str:
    """Return the source of the program `name` without importing it, since it needs the image's libraries."""
    return (pkgutil.get_data(__name__, f"{name}.py") or b"").decode()
