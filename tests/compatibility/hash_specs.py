"""Cluster specs whose hashes `format_v1.json` pins."""

from tests.harness.manifests import build_cluster_spec, build_group, build_template

_DETAILED_TEMPLATE = {
    "metadata": {"labels": {"team": "ml"}, "annotations": {"empty": ""}},
    "spec": {
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "gpu"}],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1024Mi"}}],
        "containers": [
            {
                "name": "ray",
                "image": "rayproject/ray:2.55.0",
                "ports": [{"containerPort": 8000, "protocol": "TCP"}],
                "resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 1, "memory": "1G"}},
            }
        ],
    },
}

HASH_SPECS = {
    "fixed": build_cluster_spec(build_group(replicas=2)),
    "autoscaling": build_cluster_spec(
        build_group(idleTimeoutSeconds=30, priority=2),
        enableInTreeAutoscaling=True,
        autoscalerOptions={"idleTimeoutSeconds": 10, "upscalingMode": "Conservative", "version": "v2"},
    ),
    "auth": build_cluster_spec(
        build_group(), rayVersion="2.61.0", authOptions={"mode": "token", "secretName": "token"}
    ),
    "tls": build_cluster_spec(build_group(), tlsOptions={"enabled": True}),
    "fault-tolerance": build_cluster_spec(
        build_group(),
        gcsFaultToleranceOptions={
            "redisAddress": "redis:6379",
            "externalStorageNamespace": "ray",
            "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}},
        },
    ),
    "multi-host": build_cluster_spec(
        build_group("gpu", numOfHosts=4, template=build_template(gpu=8)), build_group("cpu")
    ),
    "detailed": build_cluster_spec(
        build_group(
            template=_DETAILED_TEMPLATE, rayStartParams={"num-cpus": "2"}, resources={"disk": "1"}, labels={"a": "b"}
        ),
        headServiceAnnotations={"internal": "true"},
    ),
}
