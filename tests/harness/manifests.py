"""Builders of minimal manifests. Extra keyword arguments are fields, under their JSON names."""

IMAGE = "rayproject/ray:2.61.0"


def build_template(cpu="1", memory="1Gi", image=IMAGE, gpu=0, **pod_spec):
    limits = {"cpu": str(cpu), "memory": memory} | ({"nvidia.com/gpu": str(gpu)} if gpu else {})
    return {"spec": {"containers": [{"name": "ray", "image": image, "resources": {"limits": limits}}], **pod_spec}}


def build_group(name="workers", replicas=0, **fields):
    return {
        "groupName": name,
        "replicas": replicas,
        "minReplicas": 0,
        "maxReplicas": 10,
        "template": build_template(),
        **fields,
    }


def build_cluster_spec(*groups, image=IMAGE, **fields):
    head = {"rayStartParams": {"num-cpus": "0"}, "template": build_template(memory="2Gi", image=image)}
    return {"headGroupSpec": head, "workerGroupSpecs": list(groups), **fields}


def build_resource(kind, name, spec, api_version="ray.io/v1", **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def build_ray_cluster(name, *groups, **fields):
    return build_resource("RayCluster", name, build_cluster_spec(*groups, **fields))


def build_ray_policy(name="policy", **spec):
    return build_resource("RayPolicy", name, spec, "rayward.io/v1alpha1")


def mount_code_config_map(template):
    """Mount the ConfigMap "code" on the import path of the first container of `template`, and return `template`."""
    template["spec"]["volumes"] = [{"name": "code", "configMap": {"name": "code"}}]
    template["spec"]["containers"][0] |= {
        "env": [{"name": "PYTHONPATH", "value": "/code"}],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
    }
    return template
