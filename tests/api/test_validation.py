"""Each case has one invalid field, and must yield exactly one error with the expected severity and field."""

import pytest

from rayward.api.feature_gates import FeatureGate, FeatureGates
from rayward.api.validation import Severity, ValidationContext, summarize_errors, validate_object
from tests.api.manifests import (
    HEAD,
    INCREMENTAL,
    RAY_CONTAINER,
    REMOVE,
    UPGRADE_OPTIONS,
    WORKERS,
    build_cluster,
    build_cluster_spec,
    build_cron_job,
    build_env,
    build_group,
    build_job,
    build_policy,
    build_service,
    build_template,
    convert_to_model,
)

ERROR, ERROR_ON_CREATE, WARNING = Severity
ALL_GATES = ValidationContext(FeatureGates(frozenset(FeatureGate)))

HEAD_ENV = f"{HEAD}.{RAY_CONTAINER}.env"
FT = "spec.gcsFaultToleranceOptions"
AUTOSCALING = {"spec.enableInTreeAutoscaling": True}
SIDECAR = AUTOSCALING | {"spec.autoscalerOptions.command": ["mine"]}
V2 = {"spec.autoscalerOptions.version": "v2"}
REDIS = {f"{FT}.redisAddress": "redis:6379"}
ROCKSDB = {f"{FT}.backend": "rocksdb"}
TLS = {"spec.tlsOptions.enabled": True}
COLLECTOR = "spec.historyServerOptions.collectorOptions"
HISTORY = {COLLECTOR: {"image": "collector", "env": build_env(STORAGE_BACKEND="s3", S3_REGION="north")}}
K8S_AUTH = {"mode": "token", "enableK8sTokenAuth": True}
SELECTOR = {"spec.clusterSelector": {"ray.io/cluster": "shared"}, "spec.rayClusterSpec": REMOVE}
SHUTDOWN = {"spec.shutdownAfterJobFinishes": True}
RULES = "spec.deletionStrategy.deletionRules"
JOB_AUTOSCALING = {"spec.rayClusterSpec.enableInTreeAutoscaling": True}


def build_deletion_rule(action, seconds=0, outcome="SUCCEEDED"):
    return {"policy": action, "condition": {"jobStatus": outcome, "ttlSeconds": seconds}}


def build_legacy_deletion_strategy(on_success, on_failure):
    return {"spec.deletionStrategy": {"onSuccess": {"policy": on_success}, "onFailure": {"policy": on_failure}}}


def build_annotation_change(key, value):
    return {"metadata.annotations": {key: value}}


VALID_MANIFESTS = [
    build_cluster(),
    build_cluster(
        {f"{WORKERS}.maxReplicas": 2**31 - 1, f"{WORKERS}.numOfHosts": 2304, f"{WORKERS}.groupName": "GPU-a100"}
    ),
    build_cluster(AUTOSCALING | {f"{WORKERS}.{name}": 1 for name in ("idleTimeoutSeconds", "priority")}),
    build_cluster(AUTOSCALING | {f"{WORKERS}.suspend": True}),
    build_cluster(SIDECAR | V2 | {f"{WORKERS}.idleTimeoutSeconds": 0, f"{WORKERS}.priority": 1}),
    build_cluster(SIDECAR | {HEAD_ENV: build_env(RAY_enable_autoscaler_v2="1"), f"{WORKERS}.idleTimeoutSeconds": 5}),
    build_cluster({f"{HEAD}.rayStartParams": {"num-cpus": "$CPUS", "resources": '"{\\"disk\\": 1}"'}}),
    build_cluster(
        {
            f"{WORKERS}.{RAY_CONTAINER}.image": "acme/trainer:1.0.0",
            f"{HEAD}.{RAY_CONTAINER}.image": "x",
            "spec.authOptions": K8S_AUTH,
        }
    ),
    build_cluster(
        build_annotation_change("ray.io/ft-enabled", "true") | {HEAD_ENV: build_env(RAY_REDIS_ADDRESS="redis")}
    ),
    build_cluster(
        REDIS | TLS | HISTORY | {"spec.networkPolicy.workerGroups": [{"groupName": "small", "egressRules": [{}]}]}
    ),
    build_cluster(ROCKSDB | {f"{FT}.storage.size": "2Gi"}),
    build_job(),
    build_job(SELECTOR),
    build_job({"spec.submissionMode": "InteractiveMode", "spec.entrypoint": ""}),
    build_job(
        JOB_AUTOSCALING
        | {
            RULES: [
                build_deletion_rule("DeleteSelf", 9),
                build_deletion_rule("DeleteWorkers", 9),
                build_deletion_rule("DeleteSelf", 0, "FAILED"),
            ]
        }
    ),
    build_job(build_legacy_deletion_strategy("DeleteCluster", "DeleteNone")),
    build_service(),
    build_service(INCREMENTAL | build_annotation_change("ray.io/initializing-timeout", "10m")),
    build_cron_job({"spec.schedule": "@every 2h", "spec.timeZone": "Asia/Kolkata"}),
    build_policy({"spec.limits.memory": "1Ti", "spec.rollout": {"maxSurge": 0}, "spec.disruptionBudget": {}}),
]

INVALID_CLUSTER_CASES = [
    ({"metadata.name": "x" * 54}, ERROR, "metadata.name has 54 characters"),
    ({"metadata.name": "1st"}, ERROR, "metadata.name is '1st'"),
    ({f"{HEAD}.template": {}}, ERROR, "headGroupSpec.template.spec.containers has no container"),
    ({f"{WORKERS}.{RAY_CONTAINER}.name": REMOVE}, ERROR_ON_CREATE, "containers[0].name is missing"),
    ({f"{WORKERS}.{RAY_CONTAINER}.env": "A=1"}, ERROR, "env is the text 'A=1', not a list"),
    (
        {f"{WORKERS}.{RAY_CONTAINER}.resources.limits.memory": "4GB"},
        ERROR,
        "memory is '4GB', which is not a quantity; write 4Gi",
    ),
    ({f"{WORKERS}.{RAY_CONTAINER}.resources.limits.memory": "512m"}, WARNING, "write 512Mi"),
    ({f"{WORKERS}.{RAY_CONTAINER}.resources.limits.cpu": -1}, ERROR_ON_CREATE, "limits.cpu is -1"),
    (
        {f"{WORKERS}.{RAY_CONTAINER}.resources.requests.cpu": "1500m"},
        ERROR_ON_CREATE,
        "requests.cpu is 1500m, above the limit of 1",
    ),
    ({f"{WORKERS}.{RAY_CONTAINER}.resources": {}}, WARNING, "resources sets no CPU"),
    ({f"{WORKERS}.template.spec.nodeSelecter": {}}, WARNING, "did you mean nodeSelector?"),
    (
        {f"{WORKERS}.{RAY_CONTAINER}.lifecycle.preStop.exec.command": ["sh", "-c", "ray stop"]},
        WARNING,
        "preStop runs `ray stop`",
    ),
    (
        {f"{WORKERS}.{RAY_CONTAINER}.image": "rayproject/ray:2.61.1"},
        ERROR_ON_CREATE,
        "has Ray 2.61.1, which cannot join a head on Ray 2.61.0",
    ),
    ({"spec.rayVersion": "2.52.0"}, WARNING, "the head's image has Ray 2.61.0"),
    ({"spec.rayVersion": "latest"}, WARNING, "is not a version"),
    ({f"{HEAD}.serviceType": "Nodeport"}, ERROR_ON_CREATE, "serviceType is 'Nodeport'"),
    ({f"{WORKERS}.minReplicas": 6}, ERROR, "minReplicas is 6, above maxReplicas 5"),
    ({f"{WORKERS}.minReplicas": -1}, ERROR, "minReplicas is -1"),
    ({f"{WORKERS}.maxReplicas": -1}, ERROR, "maxReplicas is -1"),
    ({f"{WORKERS}.replicas": -1}, ERROR_ON_CREATE, "replicas is -1"),
    ({f"{WORKERS}.replicas": 2**31 - 1}, WARNING, "maxReplicas allows only 5"),
    ({f"{WORKERS}.minReplicas": 2}, WARNING, "minReplicas keeps 2"),
    ({f"{WORKERS}.numOfHosts": 0}, ERROR_ON_CREATE, "numOfHosts is 0"),
    ({f"{WORKERS}.numOfHosts": 10_001}, ERROR, "limit of 10,000"),
    ({f"{WORKERS}.maxReplicas": REMOVE, f"{WORKERS}.replicas": 100_001}, ERROR, "limit of 100,000"),
    (
        AUTOSCALING | {f"{WORKERS}.maxReplicas": REMOVE, f"{WORKERS}.replicas": 100_001},
        ERROR_ON_CREATE,
        "limit of 100,000",
    ),
    ({"spec.workerGroupSpecs": [{}] * 1001}, ERROR, "limit of 1,000"),
    ({"spec.workerGroupSpecs": [build_group(), build_group()]}, ERROR, "[1].groupName repeats 'small'"),
    ({f"{WORKERS}.groupName": "gpu_group"}, ERROR_ON_CREATE, "cannot be part of a pod's name"),
    (AUTOSCALING | {f"{WORKERS}.groupName": "headgroup"}, ERROR_ON_CREATE, "groupName is headgroup"),
    (
        {f"{HEAD}.resources": {"GPU": "1"}, f"{HEAD}.rayStartParams.num-cpus": "0"},
        ERROR,
        "num-cpus is set together with",
    ),
    ({f"{HEAD}.resources": {"GPU": "many"}}, ERROR_ON_CREATE, "resources.GPU is 'many'"),
    ({f"{HEAD}.rayStartParams.labels": "a=b"}, ERROR, "rayStartParams.labels"),
    ({f"{HEAD}.rayStartParams.num-cpus": "0.5"}, WARNING, "use a whole number"),
    ({f"{HEAD}.rayStartParams.--port": "1"}, WARNING, "starts with a dash"),
    ({f"{HEAD}.rayStartParams.resources": '{"disk": 1}'}, WARNING, "after the shell removes its quotes"),
    ({f"{HEAD}.labels": {"a/b/c": "x"}}, ERROR, "labels['a/b/c'] is not a valid label key"),
    ({f"{HEAD}.template.metadata.labels": {"team": "a b"}}, ERROR_ON_CREATE, "not a valid label value"),
    (AUTOSCALING | {f"{WORKERS}.idleTimeoutSeconds": -1}, ERROR, "[0].idleTimeoutSeconds is -1"),
    (AUTOSCALING | {"spec.autoscalerOptions.idleTimeoutSeconds": -1}, ERROR, "Options.idleTimeoutSeconds is -1"),
    (AUTOSCALING | {"spec.idleTerminationOptions": {}}, ERROR_ON_CREATE, "timeoutSeconds is missing"),
    (
        AUTOSCALING | {"spec.autoscalerOptions.env": build_env(KUBERAY_GEN_AUTOSCALER_START_CMD="")},
        ERROR,
        "env[0] sets",
    ),
    (AUTOSCALING | V2 | {HEAD_ENV: build_env(RAY_enable_autoscaler_v2="0")}, ERROR, "version also decides"),
    (AUTOSCALING | V2 | {f"{WORKERS}.template.spec.restartPolicy": "Always"}, ERROR, "restartPolicy is 'Always'"),
    ({HEAD_ENV: build_env(RAY_enable_autoscaler_v2="1")}, ERROR, "autoscaling is off"),
    ({f"{WORKERS}.priority": 1}, WARNING, "priority has no effect without autoscaling"),
    (SIDECAR | {f"{WORKERS}.suspend": True}, ERROR, "because autoscalerOptions sets its own command"),
    (SIDECAR | {f"{WORKERS}.idleTimeoutSeconds": 0}, ERROR, "idleTimeoutSeconds needs v2"),
    (
        SIDECAR | V2 | {f"{WORKERS}.priority": 1, "spec.rayVersion": "2.55.0", f"{HEAD}.{RAY_CONTAINER}.image": "x"},
        ERROR,
        "2.56",
    ),
    ({HEAD_ENV: build_env(RAY_REDIS_ADDRESS="redis")}, ERROR, "redisAddress instead"),
    ({f"{HEAD}.rayStartParams.redis-username": "me"}, ERROR, "redisUsername instead"),
    (REDIS | {HEAD_ENV: build_env(REDIS_PASSWORD="secret")}, ERROR, "redisPassword instead"),
    (REDIS | build_annotation_change("ray.io/ft-enabled", "true"), ERROR, "annotations['ray.io/ft-enabled']"),
    (REDIS | {f"{FT}.storage": {}}, ERROR, "storage is only for RocksDB"),
    ({FT: {}}, ERROR_ON_CREATE, "redisAddress is missing"),
    (ROCKSDB | REDIS, ERROR, "redisAddress is only for Redis"),
    (ROCKSDB | {f"{FT}.storage": {"claimName": "mine", "size": "1Gi"}}, ERROR, "size is for a new claim"),
    (
        ROCKSDB | {f"{HEAD}.{RAY_CONTAINER}.volumeMounts": [{"name": "a", "mountPath": "/data/gcs"}]},
        ERROR,
        "sets /data/gcs",
    ),
    (
        {"spec.authOptions.mode": "token", "spec.rayVersion": "2.51.0", f"{HEAD}.{RAY_CONTAINER}.image": "x"},
        WARNING,
        "need 2.52",
    ),
    (
        {"spec.authOptions": K8S_AUTH, "spec.rayVersion": "2.54.0", f"{HEAD}.{RAY_CONTAINER}.image": "x"},
        ERROR,
        "Ray 2.55",
    ),
    ({"spec.authOptions.enableK8sTokenAuth": True}, ERROR, "set mode: token"),
    ({"spec.authOptions": K8S_AUTH | {"secretName": "mine"}}, ERROR, "secretName is set together with"),
    ({"spec.authOptions.mode": "disabled", f"{HEAD}.enableIngress": True}, WARNING, "can run code"),
    (TLS | {f"{WORKERS}.{RAY_CONTAINER}.env": build_env(RAY_TLS_CA_CERT="/ca")}, ERROR, "sets RAY_TLS_CA_CERT"),
    (TLS | AUTOSCALING | {"spec.autoscalerOptions.volumeMounts": [{"name": "ray-tls"}]}, ERROR, "sets ray-tls"),
    ({"spec.networkPolicy": {"mode": "DenyAllEgress", "head": {"ingressRules": [{}]}}}, ERROR, "head.ingressRules"),
    ({"spec.networkPolicy": {"mode": "DenyAllIngress", "worker": {"egressRules": [{}]}}}, ERROR, "worker.egressRules"),
    ({"spec.networkPolicy.workerGroups": [{"groupName": "large"}]}, ERROR, "is not a worker group"),
    ({"spec.networkPolicy": {}, f"{WORKERS}.groupName": "GPU"}, ERROR, "NetworkPolicy's name"),
    ({"spec.historyServerOptions": {}}, ERROR, "collectorOptions is missing"),
    (HISTORY | {f"{COLLECTOR}.image": ""}, ERROR, "image is missing"),
    (HISTORY | {f"{COLLECTOR}.env": []}, ERROR, "lacks a literal STORAGE_BACKEND"),
    (HISTORY | {f"{COLLECTOR}.env": build_env(STORAGE_BACKEND="GCS")}, ERROR, "lacks GCS_BUCKET"),
    (
        HISTORY | {f"{COLLECTOR}.env": build_env(STORAGE_BACKEND="AzureBlob")},
        ERROR,
        "STRING or AZURE_STORAGE_ACCOUNT_URL",
    ),
    (HISTORY | {f"{HEAD}.{RAY_CONTAINER}.name": "ray-history-collector"}, ERROR, "rename it"),
    (
        {"metadata.labels": {"ray.io/originated-from-crd": "RayJob"}, "spec.upgradeStrategy.type": "None"},
        ERROR,
        "cannot be set on a RayJob's cluster",
    ),
]
INVALID_JOB_CASES = [
    ({"metadata.name": "x" * 48}, ERROR, "shorten it to 47"),
    ({"spec.rayClusterSpec": REMOVE}, ERROR, "rayClusterSpec is missing"),
    ({"spec.rayClusterSpec.workerGroupSpecs.0.minReplicas": 9}, ERROR, "spec.rayClusterSpec.workerGroupSpecs[0].min"),
    ({"spec.rayClusterSpec.authOptions": K8S_AUTH}, ERROR, "not supported in a RayJob"),
    ({"spec.rayClusterSpec.upgradeStrategy.type": "Recreate"}, ERROR_ON_CREATE, "upgradeStrategy.type"),
    ({"spec.entrypoint": " "}, WARNING, "entrypoint is missing"),
    ({"spec.entrypointResources": "GPU=1"}, ERROR_ON_CREATE, "not a JSON object"),
    ({"spec.entrypointNumGpus": -1}, ERROR_ON_CREATE, "entrypointNumGpus is -1"),
    ({"spec.runtimeEnvYAML": "pip:\n- a\n b: c"}, ERROR, "runtimeEnvYAML cannot be read at its line 3"),
    (
        {"spec.runtimeEnvYAML": "env_vars:\n  DEBUG: 1"},
        ERROR_ON_CREATE,
        "'DEBUG' to something other than text at its line 2",
    ),
    ({"spec.activeDeadlineSeconds": 0}, ERROR, "activeDeadlineSeconds is 0"),
    ({"spec.preRunningDeadlineSeconds": 0}, ERROR, "preRunningDeadlineSeconds is 0"),
    ({"spec.backoffLimit": -1}, ERROR, "backoffLimit is -1"),
    ({"spec.suspend": True}, ERROR, "suspend needs shutdownAfterJobFinishes"),
    ({"spec.ttlSecondsAfterFinished": 1}, ERROR, "ttlSecondsAfterFinished needs shutdownAfterJobFinishes"),
    ({"spec.submissionMode": "HttpMode"}, ERROR_ON_CREATE, "use one of K8sJobMode"),
    ({"spec.submissionMode": "InteractiveMode", "spec.backoffLimit": 1}, ERROR, "cannot retry"),
    ({"spec.submissionMode": "SidecarMode", "spec.submitterConfig": {}}, ERROR, "only for K8sJobMode"),
    (
        {"spec.submissionMode": "HTTPMode", "spec.submitterPodTemplate": build_template()},
        WARNING,
        "only for K8sJobMode",
    ),
    (
        {
            "spec.submissionMode": "SidecarMode",
            "spec.rayClusterSpec.headGroupSpec.template.spec.restartPolicy": "Always",
        },
        ERROR,
        "submit the job again",
    ),
    ({"spec.submitterPodTemplate": {}}, ERROR, "submitterPodTemplate.spec.containers has no container"),
    (SELECTOR | {"spec.clusterSelector": {"team": "a"}}, ERROR, "lacks the key ray.io/cluster"),
    (SELECTOR | SHUTDOWN | {"spec.suspend": True}, ERROR, "suspend needs a cluster of the job's own"),
    (SELECTOR | {"spec.submissionMode": "SidecarMode"}, ERROR, "submissionMode needs a cluster"),
    (SELECTOR | {"spec.backoffLimit": 1}, ERROR, "backoffLimit needs a cluster"),
    (SELECTOR | {"spec.rayClusterSpec": build_cluster_spec()}, WARNING, "is ignored"),
    (SELECTOR | {RULES: [build_deletion_rule("DeleteCluster")]}, ERROR, "names a shared cluster"),
    ({"spec.deletionStrategy": {}}, ERROR, "deletionStrategy is empty"),
    (SHUTDOWN | {RULES: [build_deletion_rule("DeleteSelf")]}, ERROR, "together with shutdownAfterJobFinishes"),
    (
        {RULES: [build_deletion_rule("DeleteSelf"), build_deletion_rule("DeleteSelf", 5)]},
        ERROR,
        "deletionRules[1] repeats",
    ),
    (
        {RULES: [build_deletion_rule("DeleteSelf", 1), build_deletion_rule("DeleteWorkers", 5)]},
        ERROR,
        "makes DeleteSelf come before DeleteWorkers",
    ),
    ({RULES: [{"policy": "DeleteSelf"}]}, ERROR, "exactly one of"),
    (
        build_legacy_deletion_strategy("DeleteSelf", "DeleteSelf") | {RULES: [build_deletion_rule("DeleteSelf")]},
        ERROR,
        "mixes",
    ),
    (build_legacy_deletion_strategy("DeleteSelf", ""), ERROR, "onFailure.policy is missing"),
    (build_legacy_deletion_strategy("DeleteSelf", "DeleteNone") | SHUTDOWN, ERROR, "onFailure.policy is DeleteNone"),
    (
        JOB_AUTOSCALING
        | {"spec.rayClusterSpec.autoscalerOptions.args": ["x"], RULES: [build_deletion_rule("DeleteWorkers")]},
        ERROR,
        "cannot work under Ray's autoscaler sidecar",
    ),
]
INVALID_SERVICE_CASES = [
    (build_annotation_change("ray.io/initializing-timeout", "-5m"), ERROR, "initializing-timeout'] is '-5m'"),
    ({"spec.rayClusterConfig.headGroupSpec.template": {}}, ERROR, "spec.rayClusterConfig.headGroupSpec.template"),
    ({"spec.rayClusterConfig.headGroupSpec.headService.metadata.name": "a"}, ERROR, "headService.metadata.name"),
    (
        INCREMENTAL | {"spec.rayClusterConfig.idleTerminationOptions.timeoutSeconds": 5},
        ERROR_ON_CREATE,
        "needs no driver",
    ),
    ({"spec.rayClusterDeletionDelaySeconds": -1}, ERROR, "DelaySeconds is -1"),
    (
        {"spec.serveConfigV2": "applications:\n- name: a\n\timport_path: b"},
        ERROR_ON_CREATE,
        "at its line 3: found a tab",
    ),
    ({"spec.serveConfigV2": "applications:\n- name: a"}, ERROR_ON_CREATE, "without import_path at its line 2"),
    (
        {"spec.serveConfigV2": "applications:\n- import_path: a\n- import_path: b"},
        ERROR_ON_CREATE,
        "the name 'default'",
    ),
    (
        {"spec.serveConfigV2": "http_options: {port: 9000}\napplications:\n- import_path: a"},
        WARNING,
        "sets http_options.port to 9000",
    ),
    ({"spec.serveConfigV2": ""}, WARNING, "has no applications"),
    ({"spec.upgradeStrategy.type": "Rolling"}, ERROR, "type is 'Rolling'"),
    (INCREMENTAL | {"spec.rayClusterConfig.enableInTreeAutoscaling": False}, ERROR, "is needed by an incremental"),
    (INCREMENTAL | {UPGRADE_OPTIONS: None}, ERROR, "clusterUpgradeOptions is missing"),
    (INCREMENTAL | {f"{UPGRADE_OPTIONS}.maxSurgePercent": 101}, ERROR, "maxSurgePercent is 101"),
    (INCREMENTAL | {f"{UPGRADE_OPTIONS}.stepSizePercent": 51}, ERROR, "stepSizePercent is 51"),
    (INCREMENTAL | {f"{UPGRADE_OPTIONS}.stepSizePercent": 0}, WARNING, "no upgrade would end"),
    (INCREMENTAL | {f"{UPGRADE_OPTIONS}.intervalSeconds": 0}, ERROR, "intervalSeconds is 0"),
    (INCREMENTAL | {f"{UPGRADE_OPTIONS}.gatewayClassName": ""}, ERROR, "gatewayClassName is missing"),
]
INVALID_CRON_CASES = [
    ({"metadata.name": "x" * 37}, ERROR, "shorten it to 36"),
    ({"metadata.name": "a.b"}, ERROR_ON_CREATE, "cannot begin a Service's name"),
    ({"spec.schedule": "0 25 * * *"}, ERROR, "bad hour"),
    ({"spec.schedule": "@every 10s"}, WARNING, "more than one job a minute"),
    ({"spec.timeZone": "Paris"}, ERROR, "timeZone is 'Paris'"),
    ({"spec.failedJobsHistoryLimit": -1}, ERROR, "failedJobsHistoryLimit is -1"),
    ({"spec.jobTemplate.rayClusterSpec.workerGroupSpecs.0.minReplicas": 9}, ERROR, "spec.jobTemplate.rayClusterSpec"),
    ({"spec.jobTemplate.shutdownAfterJobFinishes": False}, WARNING, "leaves a cluster running"),
]
INVALID_POLICY_CASES = [
    ({"spec.selector.matchExpressions": [{"key": "a", "operator": "In"}]}, ERROR, "In needs it"),
    ({"spec.selector.matchExpressions": [{"key": "a", "operator": "Exists", "values": ["b"]}]}, ERROR, "not used"),
    ({"spec.groups": [{"name": "a"}, {"name": "a"}]}, ERROR, "groups[1].name repeats"),
    ({"spec.limits.memory": "lots"}, ERROR_ON_CREATE, "limits.memory is 'lots'"),
    ({"spec.scaleDown.order": [{"policy": "HostIPRange", "values": ["10.0/8"]}]}, ERROR, "values[0] is '10.0/8'"),
    ({"spec.scaleDown.order": [{"policy": "Plugin"}]}, ERROR, "Plugin needs it"),
    ({"spec.scaleDown.order": [{"policy": "Newest", "values": ["a"]}]}, ERROR, "not used by Newest"),
    ({"spec.rollout": {"maxSurge": "0%", "maxUnavailable": 0}}, ERROR, "no worker could be replaced"),
    ({"spec.serviceUpgrade": {"maxSurge": 0, "maxUnavailable": "0%"}}, ERROR, "no worker could be replaced"),
    ({"spec.serviceUpgrade": {"maxUnavailable": "101%"}}, ERROR, "a percentage such as 25%"),
    ({"spec.disruptionBudget.maxUnavailable": "half"}, ERROR, "maxUnavailable is 'half'"),
]
INVALID_CASES = {
    build_cluster: INVALID_CLUSTER_CASES,
    build_job: INVALID_JOB_CASES,
    build_service: INVALID_SERVICE_CASES,
    build_cron_job: INVALID_CRON_CASES,
    build_policy: INVALID_POLICY_CASES,
}


@pytest.mark.parametrize("manifest", VALID_MANIFESTS)
def test_validation_returns_no_errors_when_object_is_valid(manifest):
    assert validate_object(convert_to_model(manifest), ALL_GATES) == []


@pytest.mark.parametrize(
    ("build_manifest", "changes", "severity", "expected_text"),
    [
        pytest.param(build_manifest, *row, id=f"{build_manifest.__name__}: {row[2]}")
        for build_manifest, rows in INVALID_CASES.items()
        for row in rows
    ],
)
def test_validation_returns_one_error_per_invalid_field(build_manifest, changes, severity, expected_text):
    (field_error,) = validate_object(convert_to_model(build_manifest(changes)), ALL_GATES)
    assert expected_text in str(field_error)
    assert field_error.severity is severity
    assert field_error.is_unknown_field == ("did you mean" in expected_text)


@pytest.mark.parametrize(
    ("gate", "manifest"),
    [
        (FeatureGate.JOB_DELETION_POLICY, build_cluster({f"{WORKERS}.suspend": True})),
        (FeatureGate.JOB_DELETION_POLICY, build_job({RULES: [build_deletion_rule("DeleteSelf")]})),
        (FeatureGate.MTLS, build_cluster(TLS)),
        (FeatureGate.NETWORK_POLICY, build_cluster({"spec.networkPolicy": {}})),
        (FeatureGate.EMBEDDED_STORAGE, build_cluster(ROCKSDB)),
        (FeatureGate.HISTORY_SERVER, build_cluster(HISTORY)),
        (FeatureGate.CRON_JOB, build_cron_job()),
    ],
)
def test_feature_is_rejected_when_its_gate_is_disabled(gate, manifest):
    (field_error,) = validate_object(
        convert_to_model(manifest), ValidationContext(FeatureGates(frozenset(FeatureGate) - {gate}))
    )
    assert field_error.severity is ERROR
    assert f"{gate}=true" in field_error.hint


def test_suspended_group_is_rejected_when_sidecar_is_requested():
    suspended = convert_to_model(build_job(JOB_AUTOSCALING | {"spec.rayClusterSpec.workerGroupSpecs.0.suspend": True}))
    (field_error,) = validate_object(suspended, ValidationContext(sidecar_requested="the running head has it"))
    assert field_error.path == ("spec", "rayClusterSpec", "workerGroupSpecs", 0, "suspend")
    assert "because the running head has it" in field_error.message


def test_errors_are_sorted_by_severity_and_only_error_blocks_running_objects():
    changes = {"spec.rayVersion": "x", f"{HEAD}.serviceType": "x", f"{WORKERS}.minReplicas": 9}
    field_errors = validate_object(convert_to_model(build_cluster(changes)), ALL_GATES)
    results = [(field_error.is_blocking(), field_error.is_blocking(running=True)) for field_error in field_errors]
    assert results == [(True, True), (True, False), (False, False)]


def test_summary_is_bounded_and_counts_omitted_errors():
    field_errors = validate_object(
        convert_to_model(build_cluster({"spec.workerGroupSpecs": [build_group("x" * 5000)] * 200})), ALL_GATES
    )
    summary = summarize_errors(field_errors, limit=500)
    assert len(summary) <= 500
    assert summary.endswith(f"And {len(field_errors) - summary.count('groupName')} more.")
