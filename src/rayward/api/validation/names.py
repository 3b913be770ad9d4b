"""Validate names and labels by the Kubernetes rules for the objects that are generated from them."""

import re

from rayward.api.meta import ObjectMeta
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, format_value
from rayward.sdk.limits import NAME_PATTERN

_SERVICE_NAME = re.compile(NAME_PATTERN)
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_DNS_SUBDOMAIN = re.compile(r"(?:[a-z0-9]++(?:-++[a-z0-9]++)*+(?:\.(?!\Z)|\Z))++")
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_LABEL_FORM = "up to 63 letters, digits, dashes, dots and underscores, with a letter or digit at each end"
QUALIFIED_NAME_HINT = f"after an optional domain and slash, use {_LABEL_FORM}"


def is_dns_label(text: str) -> bool:
    return _DNS_LABEL.fullmatch(text) is not None


def is_dns_name(text: str) -> bool:
    return len(text) <= 253 and all(is_dns_label(part) for part in text.split("."))


def is_dns_subdomain(text: str) -> bool:
    """Unlike DNS, Kubernetes does not limit the length of each part of a name."""
    return len(text) <= 253 and _DNS_SUBDOMAIN.fullmatch(text) is not None


def is_qualified_name(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return _LABEL_VALUE.fullmatch(name) is not None and (not slash or is_dns_subdomain(prefix))


def validate_name(metadata: ObjectMeta, max_length: int, format_severity: Severity = Severity.ERROR) -> FieldErrors:
    path, name = ("metadata", "name"), metadata.name
    if not name:
        yield FieldError(path, "is missing", "add it")
    elif len(name) > max_length:
        message = f"has {len(name)} characters, which is too long for the names generated from it"
        yield FieldError(path, message, f"shorten it to {max_length}")
    elif not _SERVICE_NAME.fullmatch(name):
        hint = "use lower-case letters, digits and dashes, with a letter first and no dash last"
        yield FieldError(path, f"is {format_value(name)}, which cannot begin a Service's name", hint, format_severity)


def validate_labels(labels: dict[str, str], path: FieldPath, severity: Severity = Severity.ERROR) -> FieldErrors:
    for key, value in labels.items():
        if not is_qualified_name(key):
            yield FieldError((*path, key), "is not a valid label key", QUALIFIED_NAME_HINT, severity)
        if value and not _LABEL_VALUE.fullmatch(value):
            message = f"is {format_value(value)}, which is not a valid label value"
            yield FieldError((*path, key), message, f"use {_LABEL_FORM}", severity)
