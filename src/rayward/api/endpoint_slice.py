"""The fields of an EndpointSlice that identify the ready pods of a Service."""

import msgspec

from rayward.api.meta import ApiModel, KubeObject, ObjectReference


class EndpointConditions(ApiModel, frozen=True, kw_only=True):
    ready: bool | None = None


class ServiceEndpoint(ApiModel, frozen=True, kw_only=True):
    conditions: EndpointConditions = msgspec.field(default_factory=EndpointConditions)
    target_ref: ObjectReference | None = None


class EndpointSlice(KubeObject, frozen=True, kw_only=True):
    endpoints: tuple[ServiceEndpoint, ...] | None = None
