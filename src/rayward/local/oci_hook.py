"""`oci_hook.py EDITS RUNC_ARGUMENTS...` adapts a container's OCI spec to the local cluster before `runc create`.

It runs with `python -IS` at every container start, so it imports only `json` and `sys`.
"""

import json
import sys


def main(edits_path: str, *arguments: str) -> None:
    spec_path = arguments[arguments.index("--bundle") + 1] + "/config.json"
    with open(edits_path) as edits_file, open(spec_path) as spec_file:  # noqa: PTH123
        edits, spec = json.load(edits_file), json.load(spec_file)

    container_mounts = [mount for mount in spec["mounts"] if mount["type"] != "cgroup"]
    system, host_mounts = (
        [{"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]} for path in edits[kind]]
        for kind in ("system", "host_mounts")
    )
    # Host mounts come last, so that a pod's volume on /tmp or /home cannot hide them.
    spec["mounts"] = system + container_mounts + host_mounts
    spec["linux"].pop("resources", None)
    spec["linux"].pop("cgroupsPath", None)
    if edits["single_uid"]:
        spec["process"]["user"] = {"uid": 0, "gid": 0}
        for mount in container_mounts:
            mount["options"] = [option for option in mount.get("options", []) if option != "gid=5"]

    with open(spec_path, "w") as spec_file:  # noqa: PTH123
        spec_file.write(json.dumps(spec))


if __name__ == "__main__":
    main(*sys.argv[1:])
