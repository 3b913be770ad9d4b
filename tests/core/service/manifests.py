"""RayService specs for tests."""

import json


def build_serve_config(import_path="fixed:app", **deployment):
    application = {"name": "app", "import_path": import_path, "route_prefix": "/"}
    if deployment:
        application["deployments"] = [{"name": "Model", **deployment}]
    return json.dumps({"applications": [application]}, indent=1)


def build_template(image):
    return {"spec": {"containers": [{"name": "ray", "image": f"rayproject/ray:2.61.0-{image}"}]}}


def build_group(name="gpu", image="a", **fields):
    return {
        "groupName": name,
        "replicas": 0,
        "minReplicas": 0,
        "maxReplicas": 2,
        "template": build_template(image),
        **fields,
    }


def build_cluster_spec(image="a", **fields):
    head = {"template": build_template(image)}
    return {"enableInTreeAutoscaling": True, "headGroupSpec": head, "workerGroupSpecs": [build_group()], **fields}


def build_incremental_strategy(surge=50, step=25, interval=10):
    options = {
        "gatewayClassName": "mesh",
        "maxSurgePercent": surge,
        "stepSizePercent": step,
        "intervalSeconds": interval,
    }
    return {"type": "NewClusterWithIncrementalUpgrade", "clusterUpgradeOptions": options}


def build_ray_service(name="shop", annotations=None, **spec):
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayService",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"serveConfigV2": build_serve_config(), "rayClusterConfig": build_cluster_spec(), **spec},
    }
