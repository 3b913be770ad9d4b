"""Derive the table of embedded Kubernetes types from an API server's OpenAPI document.

    kubectl get --raw /openapi/v2 | python scripts/kubernetes_types.py > src/rayward/api/kubernetes_types.json

Use a Kubernetes at least as new as the libraries of the Go programs that read Ray's objects. A field that the table
lacks is stored unchecked. The table is now from Kubernetes 1.36.
"""

import json
import sys

ROOTS = [
    "io.k8s.api.core.v1.PodTemplateSpec",
    "io.k8s.api.core.v1.Service",
    "io.k8s.api.networking.v1.IngressTLS",
    "io.k8s.api.networking.v1.NetworkPolicyEgressRule",
    "io.k8s.api.networking.v1.NetworkPolicyIngressRule",
]
SCALARS = {"IntOrString", "Quantity", "Time"}


def main() -> None:
    document = json.load(sys.stdin)
    table: dict[str, dict[str, str]] = {}

    def format_type(schema: dict) -> str:
        if "$ref" in schema:
            return register_definition(schema["$ref"].rpartition("/")[2])
        if schema["type"] == "array":
            return "[]" + format_type(schema["items"])
        if schema["type"] == "object":
            return "{}" + format_type(schema["additionalProperties"])
        return schema.get("format", schema["type"])

    def register_definition(definition: str) -> str:
        name = definition.rpartition(".")[2]
        if name not in SCALARS and name not in table:
            fields = document["definitions"][definition].get("properties", {})
            table[name] = {field: format_type(schema) for field, schema in fields.items()}
        return name

    for root in ROOTS:
        register_definition(root)
    rows = (f"{json.dumps(name)}: {json.dumps(fields)}" for name, fields in sorted(table.items()))
    print("{\n" + ",\n".join(rows) + "\n}")


if __name__ == "__main__":
    main()
