"""The Gateway API's CRDs: the real ones from the directory RAYWARD_TEST_GATEWAY_CRDS, or else two minimal ones."""

import os
from pathlib import Path

from rayward.api import kinds
from rayward.api.yaml_codec import load_all

REAL_CRDS = os.environ.get("RAYWARD_TEST_GATEWAY_CRDS", "")


def load_gateway_crds():
    if REAL_CRDS:
        paths = sorted(Path(REAL_CRDS).glob("*.yaml"))
        manifests = [document.value for path in paths for document in load_all(path.read_text())]
        return [manifest for manifest in manifests if manifest and manifest["kind"] == kinds.CRD.name]
    return [_build_minimal_crd(kind) for kind in (kinds.GATEWAY, kinds.HTTP_ROUTE)]


def _build_minimal_crd(kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    return {
        "apiVersion": kinds.CRD.api_version,
        "kind": kinds.CRD.name,
        "metadata": {
            "name": f"{kind.plural}.{kind.group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.name, "plural": kind.plural},
            "versions": [version],
        },
    }
