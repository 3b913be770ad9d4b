"""Detection and comparison of a cluster's Ray version."""

import re

from rayward.api.cluster import GroupSpec, RayClusterSpec

type Version = tuple[int, int]
type Release = tuple[int, ...]
"""A version, with its patch number if known. Empty if the version is unknown."""

TOKEN_AUTH_VERSION = (2, 52)

_OFFICIAL_IMAGE = re.compile(r"(?:.*/)?(?:rayproject|anyscale)/ray(?:-ml|-llm)?:[^@]+")
_VERSION = re.compile(r"\s*v?([0-9]{1,4})\.([0-9]{1,4})(?![0-9])(?:\.([0-9]{1,4})(?![0-9a-z]))?")
_OFFICIAL_IMAGE_NAMES = frozenset({"ray", "ray-ml", "ray-llm"})
_OFFICIAL_TAG_PATTERN = re.compile(r"2\.[0-9]+\.[0-9]+(?:\.[0-9a-f]{6})?-py3[0-9]")
_VERSION_IN_TAG_PATTERN = re.compile(r"(?:^|[-_.])ray[-_]?(v?2\.[0-9].*)")


def parse_release(text: str) -> Release:
    match = _VERSION.match(text)
    return tuple(int(number) for number in match.groups() if number) if match else ()


def parse_image_release(group: GroupSpec) -> Release:
    """Parse the Ray release from the tag of `group`'s image. Return an empty tuple if the tag has none.

    The tag of `acme/trainer:2.1.0` is the trainer's own version. Reading it as Ray's would turn authentication off.
    """
    image = str(group.ray_container.get("image") or "")
    name, _, tag = image.partition("@")[0].rpartition("/")[2].partition(":")
    if name in _OFFICIAL_IMAGE_NAMES or _OFFICIAL_TAG_PATTERN.match(tag):
        return parse_release(tag)
    match = _VERSION_IN_TAG_PATTERN.search(tag)
    return parse_release(match[1]) if match else ()


def are_releases_different(first_release: Release, second_release: Release) -> bool:
    """Return whether the releases differ in any component that both specify."""
    return any(
        first_part != second_part for first_part, second_part in zip(first_release, second_release, strict=False)
    )


def get_ray_version(spec: RayClusterSpec) -> Version | None:
    """Return the version from `rayVersion`, else from the head's image. Callers treat None as a recent version."""
    release = parse_release(spec.ray_version) or parse_image_release(spec.head_group_spec)
    return (release[0], release[1]) if release else None


def is_ray_version_at_least(spec: RayClusterSpec, version: Version) -> bool:
    return (get_ray_version(spec) or version) >= version


def is_head_version_at_least(spec: RayClusterSpec, version: Version) -> bool:
    """Compare `version` with the head's image, else with `rayVersion`. An unknown version counts as recent."""
    return (parse_image_release(spec.head_group_spec) or parse_release(spec.ray_version) or version) >= version


def may_support_tokens(spec: RayClusterSpec) -> bool:
    """Return False only if the head has an official Ray image without token support, and all of `spec` agrees.

    `rayVersion` may be stale, a custom image's tag may be its own, and a digest overrides a tag. An old Ray ignores
    the token, so configuring one is safe.
    """
    head = spec.head_group_spec
    if not parse_image_release(head) or not _OFFICIAL_IMAGE.fullmatch(str(head.ray_container.get("image"))):
        return True
    releases = (parse_release(spec.ray_version), *map(parse_image_release, (head, *spec.worker_group_specs)))
    return max(releases) >= TOKEN_AUTH_VERSION


def format_version(version: Release) -> str:
    return ".".join(map(str, version))
