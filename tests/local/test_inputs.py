"""Validation and caching that need no running cluster."""

import pytest

from rayward.local import binaries, cache, images
from rayward.local.cluster import LocalCluster
from rayward.local.errors import LocalClusterError
from rayward.local.options import Options


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"name": "../elsewhere"},
        {"name": ""},
        {"ray_versions": ()},
        {"ray_versions": ("2.61",)},
        {"cpus": 0},
        {"gpus": -1},
        {"controller_manager": False},
    ],
)
def test_options_error_names_the_invalid_field(invalid_fields):
    with pytest.raises(ValueError, match=f"^{next(iter(invalid_fields))}: "):
        Options(**invalid_fields)


@pytest.mark.parametrize(
    ("directory", "message"), [("relative", "not the absolute path"), ("/var/lib", "would hide"), ("/", "system")]
)
def test_start_rejects_an_invalid_host_mount(directory, message):
    with pytest.raises(LocalClusterError, match=message):
        LocalCluster(Options(host_mounts=(directory,))).start()


@pytest.mark.parametrize(
    ("tag", "version"),
    [("2.9.1", "2.9.1"), ("2.9.1-py311", "2.9.1"), ("2.9.10", "2.61.0"), ("2x9x1", "2.61.0"), ("latest", "2.61.0")],
)
def test_image_tag_selects_a_ray_version_only_on_a_full_match(tag, version):
    assert images.select_ray_version(tag, ("2.61.0", "2.9.1")) == version


def test_fetch_suggests_an_external_cluster_when_the_platform_is_unsupported(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(LocalClusterError, match=r"(?s)arm64.*rayward operator"):
        binaries.fetch_binaries(Options())


def test_install_restarts_when_interrupted_and_is_cached_when_complete(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWARD_CACHE_DIR", str(tmp_path))

    def raise_interrupt(directory):
        (directory / "partial").touch()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        cache.install_once("tool", ["1"], raise_interrupt)
    directory = cache.install_once("tool", ["1"], lambda directory: (directory / "binary").touch())
    assert {path.name for path in directory.iterdir()} == {"binary", ".complete"}
    assert cache.install_once("tool", ["1"], raise_interrupt) == directory
    assert cache.install_once("tool", ["2"], lambda _: None) != directory
