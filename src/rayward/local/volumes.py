"""The provisioner of the default storage class: one directory per claim, removed when the claim is deleted."""

import http.client
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from rayward.local.control_plane import ControlPlane

PROVISIONER = "rayward.io/local"
VOLUMES_DIRECTORY = Path("/var/lib/volumes")
_VOLUMES_PATH = "/api/v1/persistentvolumes"
_PROVISIONED_BY_ANNOTATION = "pv.kubernetes.io/provisioned-by"


def start_provisioner(control_plane: ControlPlane) -> None:
    metadata = {"name": "standard", "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    control_plane.request(
        "POST", "/apis/storage.k8s.io/v1/storageclasses", {"metadata": metadata, "provisioner": PROVISIONER}
    )
    for path, handle in ("/api/v1/persistentvolumeclaims", _provision_volume), (_VOLUMES_PATH, _reclaim_volume):
        threading.Thread(target=_watch_resource, args=(control_plane, path, handle), daemon=True).start()


def _watch_resource(control_plane: ControlPlane, path: str, handle: Callable[[ControlPlane, Any], None]) -> None:
    while True:
        try:
            for event in control_plane.watch(path):
                if event["type"] in {"ADDED", "MODIFIED"}:
                    _handle_idempotently(handle, control_plane, event["object"])
        except OSError, http.client.HTTPException:
            traceback.print_exc()
        time.sleep(1)


def _handle_idempotently(handle: Callable[[ControlPlane, Any], None], control_plane: ControlPlane, item: Any) -> None:
    try:
        handle(control_plane, item)
    except HTTPError as error:
        if error.code not in {HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND}:
            raise


def _provision_volume(control_plane: ControlPlane, claim: Any) -> None:
    metadata, spec = claim["metadata"], claim["spec"]
    requested_provisioner = metadata.get("annotations", {}).get("volume.kubernetes.io/storage-provisioner")
    if requested_provisioner != PROVISIONER or spec.get("volumeName"):
        return
    directory = VOLUMES_DIRECTORY / f"pvc-{metadata['uid']}"
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o777)
    volume = {
        "metadata": {"name": directory.name, "annotations": {_PROVISIONED_BY_ANNOTATION: PROVISIONER}},
        "spec": {
            "accessModes": spec["accessModes"],
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(directory)},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": spec["storageClassName"],
        },
    }
    control_plane.request("POST", _VOLUMES_PATH, volume)


def _reclaim_volume(control_plane: ControlPlane, volume: Any) -> None:
    is_owned = volume["metadata"].get("annotations", {}).get(_PROVISIONED_BY_ANNOTATION) == PROVISIONER
    is_released = volume["status"].get("phase") == "Released"
    if is_owned and is_released and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
        shutil.rmtree(VOLUMES_DIRECTORY / volume["metadata"]["name"], ignore_errors=True)
        control_plane.request("DELETE", f"{_VOLUMES_PATH}/{volume['metadata']['name']}")
