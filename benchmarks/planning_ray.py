"""Times Ray's v2 scheduler on GCS replies. It runs in Ray's own Python, imports only the scheduler and starts no Ray.

Reads one JSON job per line. Prints the launch counts and CPU seconds of each, or null if it exceeds its time limit.
"""

import base64
import json
import logging
import signal
import sys
import time

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind


class SchedulerTimeoutError(BaseException):
    pass


def raise_timeout(*_):
    raise SchedulerTimeoutError


def build_running_instance(node):
    group, name = node.labels["ray.io/node-group"], node.instance_id
    node.ray_node_type_name = group
    kind = NodeKind.HEAD if group == "headgroup" else NodeKind.WORKER
    record = Instance(
        instance_id=name, instance_type=group, status=Instance.RAY_RUNNING, node_id=node.node_id.hex(), node_kind=kind
    )
    return AutoscalerInstance(cloud_instance_id=name, ray_node=node, im_instance=record)


def run_scheduler(job):
    """Run the scheduler on `job`. The time excludes parsing and the rest of Ray's autoscaler."""
    state = GetClusterResourceStateReply.FromString(base64.b64decode(job["reply"])).cluster_resource_state
    groups = {name: NodeTypeConfig(name, 0, 10**6, resources=resources) for name, resources in job["groups"].items()}
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={**groups, "headgroup": NodeTypeConfig("headgroup", 0, 1, resources={})},
        idle_timeout_s=60,
        resource_requests=list(state.pending_resource_requests),
        current_instances=list(map(build_running_instance, state.node_states)),
    )
    start = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, job["limit"])
    try:
        reply = ResourceDemandScheduler().schedule(request)
    except SchedulerTimeoutError:
        return None
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.process_time() - start
    assert not reply.infeasible_resource_requests
    return {"launch": {launch.instance_type: launch.count for launch in reply.to_launch}, "seconds": seconds}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    signal.signal(signal.SIGPROF, raise_timeout)
    for line in sys.stdin:
        print(json.dumps(run_scheduler(json.loads(line))), flush=True)
