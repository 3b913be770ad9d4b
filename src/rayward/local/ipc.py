"""The protocol between a cluster and its owner (the process that started it), on the supervisor's stdin and stdout.

The owner writes a LaunchConfig and then commands, one per line. Each gets one JSON reply: an error message, or null.
When stdin closes, even because the owner was killed, the cluster stops unless it has received DETACH.
"""

import os
from enum import StrEnum

import msgspec


class SupervisorCommand(StrEnum):
    RESTART_API_SERVER = "restart-api-server"
    RESTART_CONTROLLER_MANAGER = "restart-controller-manager"
    DETACH = "detach"


def send_reply(error: str | None = None) -> None:
    os.write(1, msgspec.json.encode(error) + b"\n")
