"""The protobuf messages of Ray's GCS that Rayward uses, with only the fields that it needs.

The wire format holds only field numbers and types, which are the same from Ray 2.10 to 2.61, except in `Publication`.
A field that an older Ray lacks decodes as empty. Enums are declared as integers, and replies are flattened where the
wire format allows.
"""

from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

AUTOSCALER = "/ray.rpc.autoscaler.AutoscalerStateService/"
GET_STATE = AUTOSCALER + "GetClusterResourceState"
GET_STATUS = AUTOSCALER + "GetClusterStatus"
REPORT_STATE = AUTOSCALER + "ReportAutoscalingState"
DRAIN_NODE = AUTOSCALER + "DrainNode"
GET_CLUSTER_ID = "/ray.rpc.NodeInfoGcsService/GetClusterId"
GET_JOBS = "/ray.rpc.JobInfoGcsService/GetAllJobInfo"
GET_ACTORS = "/ray.rpc.ActorInfoGcsService/GetAllActorInfo"
GET_KEY = "/ray.rpc.InternalKVGcsService/InternalKVGet"
DELETE_KEY = "/ray.rpc.InternalKVGcsService/InternalKVDel"
PUBLISH_BEFORE_2_56 = "/ray.rpc.InternalPubSubGcsService/GcsPublish"
PUBLISH = "/ray.rpc.ObservabilityPubSubService/GcsPublish"
REPORT_JOB_ERROR = "/ray.rpc.ObservabilityPubSubService/ReportJobError"
GET_NAMED_ACTORS = "/ray.rpc.ActorInfoGcsService/ListNamedActors"

NODE_RUNNING, NODE_DEAD, NODE_IDLE, NODE_DRAINING = 1, 2, 3, 4
LABEL_IN, LABEL_NOT_IN = 1, 2
STRICT_PACK = 2
DRAIN_IDLE, DRAIN_PREEMPTION = 1, 2
ACTOR_PENDING_CREATION, ACTOR_ALIVE, ACTOR_RESTARTING = 1, 2, 3
ACTOR_STARTING_STATES = (ACTOR_PENDING_CREATION, ACTOR_RESTARTING)

# A type is a scalar or a message, `[type]` for a list, or `{type}` for a map from strings.
_DECLARATIONS = {
    "Status": "1 code int32, 2 message string",
    "ClusterIdReply": "1 status Status, 2 cluster_id bytes",
    # Resource state. Requests are declared as bytes, so that each distinct one is decoded only once.
    "LabelRule": "1 key string, 2 operator int32, 3 values [string]",
    "Selector": "1 rules [LabelRule]",
    "Request": "1 resources {double}, 3 selectors [Selector]",
    "CountedRequest": "1 request bytes, 2 count int64",
    "LocalityRule": "1 key string, 2 strategy int32",
    "Locality": "1 rule LocalityRule, 2 selector Selector",
    "Bundles": "1 requests [bytes], 2 locality Locality",
    "Gang": "1 requests [bytes], 2 details string, 3 options [Bundles]",
    "Constraint": "1 requests [CountedRequest]",
    "Node": (
        "1 id bytes, 2 instance_id string, 4 available {double}, 5 total {double}, 6 dynamic_labels {string},"
        "8 status int32, 9 idle_ms int64, 10 ip string, 13 labels {string}"
    ),
    "State": (
        "3 nodes [Node], 4 requests [CountedRequest], 5 gangs [Gang], 6 constraints [Constraint], 7 session string"
    ),
    "StateReply": "1 state State",
    # Reports
    "Launch": "2 group string, 3 count int32, 4 requested_at int64",
    "Starting": "2 group string, 3 instance_id string, 4 ip string, 5 details string",
    "FailedLaunch": "2 group string, 3 count int32, 4 reason string, 5 started_at int64, 6 failed_at int64",
    "Report": (
        "2 version int64, 3 launching [Launch], 4 infeasible [bytes], 5 infeasible_gangs [Gang],"
        "6 infeasible_constraints [Constraint], 7 starting [Starting], 8 failed [FailedLaunch]"
    ),
    "ReportRequest": "1 report Report",
    "StatusReply": "1 report Report",
    # The key-value store
    "KeyRequest": "1 key bytes, 2 namespace bytes",
    "ValueReply": "1 status Status, 2 value bytes",
    # Driver output. A batch field is named after the first Ray version that gives it that number.
    "LogBatch": "1 ip string, 2 pid string, 3 job_id string, 4 is_error bool, 5 lines [string]",
    "Publication": (
        "1 channel int32, 11 batch_2_57 LogBatch, 12 batch_2_50 LogBatch, 13 batch_2_10 LogBatch,"
        # The sequence ID has one of these numbers. A message field with the same number does not decode as an integer.
        "14 sequence_14 int64, 15 sequence_15 int64, 16 sequence_16 int64"
    ),
    "PublishRequest": "1 publications [Publication]",
    "JobError": "1 job_id bytes, 2 type string, 3 message string",
    "JobErrorRequest": "1 error JobError",
    # Subscriptions
    "Empty": "1 unused int32",
    "Command": "1 channel int32, 3 unsubscribe Empty, 4 subscribe Empty",
    "CommandRequest": "1 subscriber_id bytes, 2 commands [Command]",
    "PollRequest": "1 subscriber_id bytes, 2 sequence_id int64, 3 publisher_id bytes",
    "PollReply": "1 publications [Publication], 2 publisher_id bytes",
    # Drains
    "DrainRequest": "1 node_id bytes, 2 reason int32, 3 message string, 4 deadline_ms int64",
    "DrainReply": "1 accepted bool, 2 rejection string",
    # Drivers and actors
    "Address": "1 node_id bytes, 2 ip string",
    "JobConfig": "5 namespace string",
    "Job": "2 is_dead bool, 4 driver_ip string, 6 config JobConfig, 8 end_ms uint64, 12 driver_address Address",
    "JobsRequest": "3 skip_submission_info bool, 4 skip_running_tasks bool",
    "JobsReply": "1 status Status, 2 jobs [Job]",
    "Actor": (
        "6 state int32, 7 max_restarts int64, 8 restarts int64, 9 address Address, 12 name string,36 preemptions uint64"
    ),
    "ActorFilter": "3 state int32",
    "ActorsRequest": "3 filter ActorFilter",
    "ActorsReply": "1 status Status, 2 actors [Actor]",
    "NamedActor": "2 name string",
    "NamedActorsRequest": "2 namespace string",
    "NamedActorsReply": "1 status Status, 2 actors [NamedActor]",
}

_Field = descriptor_pb2.FieldDescriptorProto


def _add_field(message: descriptor_pb2.DescriptorProto, number: int, name: str, field_type: str) -> None:
    field = message.field.add(name=name, number=number)
    field.label = _Field.LABEL_REPEATED if field_type[0] in "[{" else _Field.LABEL_OPTIONAL
    element = field_type.strip("[]{}")
    if field_type[0] == "{":
        entry = message.nested_type.add(name=name.title().replace("_", "") + "Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, "key", "string")
        _add_field(entry, 2, "value", element)
        element = f"{message.name}.{entry.name}"
    if element[0].isupper():
        field.type, field.type_name = _Field.TYPE_MESSAGE, f".{element}"
    else:
        field.type = _Field.Type.Value(f"TYPE_{element.upper()}")


def _build_message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="gcs", syntax="proto3")
    for name, fields in _DECLARATIONS.items():
        message = file.message_type.add(name=name)
        for number, field, field_type in map(str.split, fields.split(",")):
            _add_field(message, int(number), field, field_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _DECLARATIONS}


wire = SimpleNamespace(**_build_message_classes())
"""The message classes, by their names in _DECLARATIONS."""
