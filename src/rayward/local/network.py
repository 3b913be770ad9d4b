"""The cluster's network: loopback and one bridge, with no default route and no link to the outside."""

import ctypes
import fcntl
import socket
import struct
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from rayward.local.errors import build_unsupported_host_error

BRIDGE = "cni0"
POD_CIDR = IPv4Network("10.244.0.0/16")
SERVICE_CIDR = IPv4Network("10.96.0.0/16")
NODE_ADDRESS = POD_CIDR[1]
API_SERVICE_ADDRESS = SERVICE_CIDR[1]

# These ioctls avoid a dependency on the `ip` command; see netdevice(7).
_SIOCADDRT, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _SIOCSIFHWADDR = 0x890B, 0x8914, 0x8916, 0x891C, 0x8924
_SIOCBRADDBR = 0x89A0
_UP = _ETHERNET = 1


def set_up_loopback(api_port: int) -> None:
    _configure_interface("lo", _SIOCSIFFLAGS, struct.pack("h", _UP))
    # `api_port` comes from the host's ephemeral range. Reserve it, so that no client socket binds it first.
    _write_sysctl("ipv4/ip_local_reserved_ports", api_port)


def set_up_bridge() -> None:
    try:
        _call_ioctl(_SIOCBRADDBR, BRIDGE.encode() + b"\0")
        _write_sysctl("bridge/bridge-nf-call-iptables", 1)
    except OSError as error:
        raise build_unsupported_host_error(
            f"its kernel lacks bridge netfilter support ({error}). Try `sudo modprobe br_netfilter`."
        ) from error
    # A bridge without a fixed MAC address changes it when pods are added or removed, making their ARP caches stale.
    _configure_interface(BRIDGE, _SIOCSIFHWADDR, struct.pack("H", _ETHERNET) + b"\x02\x00" + NODE_ADDRESS.packed)
    _configure_interface(BRIDGE, _SIOCSIFADDR, _pack_sockaddr(NODE_ADDRESS))
    _configure_interface(BRIDGE, _SIOCSIFNETMASK, _pack_sockaddr(POD_CIDR.netmask))
    _configure_interface(BRIDGE, _SIOCSIFFLAGS, struct.pack("h", _UP))
    _add_route(SERVICE_CIDR)
    _write_sysctl("ipv4/ip_forward", 1)


def is_port_open(host: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex((host, port)) == 0


def _add_route(network: IPv4Network) -> None:
    device = ctypes.create_string_buffer(BRIDGE.encode())
    destination, mask = _pack_sockaddr(network.network_address), _pack_sockaddr(network.netmask)
    rtentry = struct.pack(
        "L16s16s16sHhLPhPLLH0L", 0, destination, b"", mask, _UP, 0, 0, 0, 0, ctypes.addressof(device), 0, 0, 0
    )
    _call_ioctl(_SIOCADDRT, rtentry)


def _pack_sockaddr(address: IPv4Address) -> bytes:
    return struct.pack("HH4s8x", socket.AF_INET, 0, address.packed)


def _configure_interface(interface: str, request: int, value: bytes) -> None:
    _call_ioctl(request, struct.pack("16s24s", interface.encode(), value))


def _call_ioctl(request: int, argument: bytes) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, request, argument)


def _write_sysctl(name: str, value: int) -> None:
    Path("/proc/sys/net", name).write_text(str(value))
