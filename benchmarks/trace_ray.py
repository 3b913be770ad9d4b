"""Answers scheduling requests with Ray's v2 scheduler. It runs in Ray's own Python, and starts no Ray.

Reads one JSON request per line. Prints the launch counts and the indexes of the workers to terminate.
"""

import json
import logging
import sys

from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.core.generated.autoscaler_pb2 import NodeState, ResourceRequest, ResourceRequestByCount
from ray.core.generated.instance_manager_pb2 import Instance, NodeKind


def build_instance(index, worker, groups):
    name, (group, available, idle_milliseconds) = str(index), worker
    record = Instance(instance_id=name, instance_type=group, status=Instance.ALLOCATED, node_kind=NodeKind.WORKER)
    node = None
    if available is not None:
        record.status, record.node_id = Instance.RAY_RUNNING, name
        node = NodeState(
            ray_node_type_name=group,
            total_resources=groups[group].resources,
            available_resources=dict(available),
            idle_duration_ms=idle_milliseconds,
        )
    return AutoscalerInstance(cloud_instance_id=name, ray_node=node, im_instance=record)


def run_scheduler(job):
    groups = {name: NodeTypeConfig(name, 0, maximum, resources=resources) for name, resources, maximum in job["groups"]}
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=groups,
        idle_timeout_s=job["idleTimeoutSeconds"],
        resource_requests=[
            ResourceRequestByCount(request=ResourceRequest(resources_bundle=dict(shape)), count=count)
            for shape, count in job["demand"]
        ],
        current_instances=[build_instance(index, worker, groups) for index, worker in enumerate(job["workers"])],
    )
    reply = ResourceDemandScheduler().schedule(request)
    return {
        "launch": {launch.instance_type: launch.count for launch in reply.to_launch},
        "terminate": [int(termination.instance_id) for termination in reply.to_terminate],
    }


if __name__ == "__main__":
    logging.disable(logging.INFO)
    for line in sys.stdin:
        print(json.dumps(run_scheduler(json.loads(line))), flush=True)
