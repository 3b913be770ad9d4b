"""Validates, generates and derives the names of objects."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from . import kinds
from .errors import InvalidSpecError
from .limits import MAX_NAME_LENGTH, NAME_PATTERN

if TYPE_CHECKING:
    from .session import Session

_MAX_REQUESTED_NAME_LENGTH = 512
_DIGEST_LENGTH = 20
_SUFFIX_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"
_SUFFIX_LENGTH = 6


def validate_name(name: str) -> str:
    if not _is_valid_name(name):
        form = "lower-case letters, digits and dashes, with a letter first and no dash last"
        raise InvalidSpecError(f"name is {name!r}; use up to {MAX_NAME_LENGTH} {form}", "name")
    return name


def generate_name(prefix: str) -> str:
    """Return a valid name that begins with a normalized `prefix` and ends with a random suffix."""
    import secrets

    return _join_name(prefix, "".join(secrets.choice(_SUFFIX_ALPHABET) for _ in range(_SUFFIX_LENGTH)))


def derive_job_name(name: str) -> str:
    """Return `name` if a RayJob can have it, and else its normalized start and 80 bits of its digest.

    The result must never change: a repeated submission after an upgrade has to find the same RayJob.
    """
    import hashlib

    if _is_valid_name(name):
        return name
    is_text = isinstance(name, str) and len(name) <= _MAX_REQUESTED_NAME_LENGTH
    if not (is_text and re.fullmatch(r"[-\w.~:+]+", name) and any(map(str.isalnum, name))):
        form = (
            f"up to {_MAX_REQUESTED_NAME_LENGTH} letters, digits and characters of '_-.~:+', with a letter or a digit"
        )
        raise InvalidSpecError(f"name is {name!r:.80}; use {form}", "name")
    return _join_name(name, hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH])


async def resolve_job_name(session: Session, name: str) -> str:
    """Return the name of the RayJob that `name` denotes. Kubernetes also stores names that the operator rejects."""
    derived_name = derive_job_name(name)
    may_exist = derived_name != name and re.fullmatch(r"[-.a-z0-9]{1,253}", name)
    return name if may_exist and await session.find(kinds.RAY_JOB, name) else derived_name


def _is_valid_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= MAX_NAME_LENGTH and re.fullmatch(NAME_PATTERN, name) is not None


def _join_name(prefix: str, suffix: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", prefix.lower()).lstrip("-0123456789")[: MAX_NAME_LENGTH - len(suffix) - 1]
    return f"{stem.rstrip('-') or 'job'}-{suffix}"
