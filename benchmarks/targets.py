"""The metrics that are compared with KubeRay's, and the target ratio of each."""

from benchmarks.operators import KUBERAY, TUNED

MANY_CLUSTERS = "1,000 clusters of 4 pods, first create to last ready (s)"
MANY_CPU = "1,000 clusters: operator CPU time (s)"
MANY_MEMORY = "1,000 clusters: peak memory (MiB)"
MANY_WRITES = "1,000 clusters: writes per cluster beyond pods and Service"
LARGE_CLUSTERS = "200 clusters of 100 pods, first create to last ready (s)"
LARGE_MEMORY = "200 clusters: peak memory (MiB)"
FAIRNESS = "One more worker while another cluster grows by 2,000 (s)"
ONE_TASK = "A task that needs a new worker, to its pod (s)"
BURST = "200 such tasks, to their 200 pods (s)"
FIRST_RESULT = "No workers: a task, to its result (s)"
READY = "A head and 2 workers, apply to ready (s)"
K8S_JOB = "RayJob in K8sJobMode, apply to Complete (s)"
HTTP_JOB = "RayJob in HTTPMode, apply to Complete (s)"
STANDBY_HTTP_JOB = "RayJob with a standby in HTTPMode, apply to Complete (s)"
STANDBY_K8S_JOB = "RayJob with a standby in K8sJobMode, apply to Complete (s)"
STANDBY_FIRST_LINE = "RayJob with a standby, apply to the program's first line; the target is 2 (s)"
FIRST_LINE = "A job command with no worker, to the program's first line (s)"
FIRST_LINE_WITH_WORKER = "A job command with one worker, to the program's first line (s)"
FIRST_RESPONSE = "RayService, apply to the first response (s)"
TRAFFIC_SWITCH = "RayService, image change to traffic on the new cluster (s)"
HANDOVER = "A worker becomes idle, to the pod in a waiting cluster (s)"
AUTOSCALER_MEMORY = "Memory per autoscaling cluster (MiB)"

TARGETS = frozendict(
    {
        MANY_CLUSTERS: {KUBERAY: 5, TUNED: 2.5},
        MANY_CPU: {KUBERAY: 5, TUNED: 5},
        MANY_MEMORY: {KUBERAY: 2, TUNED: 2},
        MANY_WRITES: {KUBERAY: 2, TUNED: 2},
        LARGE_CLUSTERS: {TUNED: 2},
        LARGE_MEMORY: {TUNED: 5},
        FAIRNESS: {KUBERAY: 100},
        ONE_TASK: {KUBERAY: 10, TUNED: 4},
        BURST: {KUBERAY: 50, TUNED: 2},
        HANDOVER: {KUBERAY: 10},
        STANDBY_HTTP_JOB: {KUBERAY: 8},
        STANDBY_K8S_JOB: {KUBERAY: 5},
        AUTOSCALER_MEMORY: {KUBERAY: 100},
        FIRST_LINE: {KUBERAY: 2},
        FIRST_LINE_WITH_WORKER: {KUBERAY: 2},
        **{metric: {KUBERAY: 2} for metric in (FIRST_RESULT, READY, K8S_JOB, HTTP_JOB, FIRST_RESPONSE, TRAFFIC_SWITCH)},
    }
)
BASELINE_TOLERANCE = 1.2
"""A target that would require beating the baseline counts as met within this multiple of the baseline."""
