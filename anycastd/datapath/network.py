"""The host's interfaces, and its routes to the peers.

pyroute2's calls block and its async API needs asyncio, so under trio call `survey` in a thread.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.ethtool.ioctl import IoctlEthtool, NoSuchDevice, NotSupportedError

from anycastd.core.services import Address

SOCKET_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}  # by IP version
TLS_OFFLOAD = "tls-hw-tx-offload"

_IFF_UP = 1
_RTN_LOCAL = 2
_SO_NETNS_COOKIE = 71
_IPV6_FREEBIND = 78
# ARPHRD_*: Ethernet; then, with no link header, PPP, raw IP, IPIP, IP6IP6, SIT, GRE, IP6GRE, tun.
_HOOKABLE_TYPES = {1, 512, 519, 768, 769, 776, 778, 823, 65534}


@dataclass(frozen=True)
class Interface:
    name: str
    up: bool
    hookable: bool  # it carries IP, and is no port of another device
    has_ipv4: bool  # an address
    has_xdp: bool = False  # anybody's program
    is_veth: bool = False
    mtu: int = 1500
    carries_ip: bool = True  # with an Ethernet header or none
    master: int = 0  # the index of the bridge or bond of which it is a port
    bridge_mac: bytes = b""
    leads_out: bool = False  # to another network namespace, as a container's veth does
    offloads_tls: bool = False  # in sending, for which the device follows the sequence numbers


@dataclass(frozen=True)
class Network:
    interfaces: Mapping[int, Interface]  # by index
    has_local_address: bool
    routes: Mapping[Address, int]  # the interface towards each peer that has a route
    mtu: int  # the least on the way to any peer
    # Not from the survey: the peers whose way has been found to take less, and how much.
    narrow_paths: Mapping[Address, int] = field(default_factory=dict)
    route_mtus: Mapping[Address, int] = field(default_factory=dict)  # from the survey again


@contextlib.contextmanager
def netlink_errors_as_os_errors() -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        code = error.code if error.code > 0 else errno.EAGAIN  # a listing that a change cut short
        raise OSError(code, os.strerror(code), "netlink") from error


def namespace_cookie() -> int:
    """Names this network namespace; no other has had the number since the machine booted."""
    with socket.socket(socket.AF_UNIX) as probe:
        return memoryview(probe.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)).cast("Q")[0]


@netlink_errors_as_os_errors()
def survey(local: Address, peers: Iterable[Address]) -> Network:
    with IPRoute() as netlink:
        links = {link["index"]: link for link in netlink.get_links()}
        addresses = {
            version: list(netlink.get_addr(family=SOCKET_FAMILIES[version]))
            for version in {4, local.version}
        }
        holders = [
            entry["index"] for entry in addresses[local.version] if _address_of(entry) == local
        ]
        routes, route_mtus = {}, {}
        for peer in peers:
            route = _route(netlink, peer, local if holders else None)
            if route and (link := links.get(route.get("RTA_OIF"))):
                routes[peer] = link["index"]
                own = link.get("IFLA_MTU"), route.get(("RTA_METRICS", "RTAX_MTU")), 65535
                route_mtus[peer] = min(filter(None, own))
    if not (mtus := list(route_mtus.values())):
        mtus = [min(links[index].get("IFLA_MTU"), 1500) for index in holders if index in links]
    numbered = {entry["index"] for entry in addresses[4]}
    return Network(
        interfaces={index: _describe(links, index, index in numbered) for index in links},
        has_local_address=bool(holders),
        routes=routes,
        route_mtus=route_mtus,
        mtu=min(mtus, default=1500),
    )


@netlink_errors_as_os_errors()
def interfaces() -> dict[int, Interface]:
    """As `survey` has them, but for their addresses."""
    with IPRoute() as netlink:
        links = {link["index"]: link for link in netlink.get_links()}
    return {index: _describe(links, index, has_ipv4=False) for index in links}


def forwards() -> bool:
    """Whether any interface but loopback does."""
    settings = Path("/proc/sys/net").glob("ipv[46]/conf/*/forwarding")
    with contextlib.suppress(FileNotFoundError):
        return any(int(each.read_text()) for each in settings if each.parent.name != "lo")
    return True  # one has just gone


@netlink_errors_as_os_errors()
def interfaces_with_xdp() -> list[int]:
    with IPRoute() as netlink:
        return [link["index"] for link in netlink.get_links() if _has_xdp(link)]


@netlink_errors_as_os_errors()
def own_addresses() -> list[tuple[int, Address]]:
    """Each with its interface's index."""
    with IPRoute() as netlink:
        entries = (e for each in SOCKET_FAMILIES.values() for e in netlink.get_addr(family=each))
        families = SOCKET_FAMILIES.values()
        return [(e["index"], _address_of(e)) for e in entries if e["family"] in families]


def is_local(address: Address) -> bool:
    with IPRoute() as netlink:
        route = _route(netlink, address, None)
    return bool(route and route["type"] == _RTN_LOCAL)


def allow_any_address(made: socket.socket) -> None:
    """Lets a socket use an address that is not ready yet, as an IPv6 one is at boot."""
    if made.family == socket.AF_INET6:
        made.setsockopt(socket.IPPROTO_IPV6, _IPV6_FREEBIND, 1)


def _route(netlink: IPRoute, destination: Address, source: Address | None) -> Any:
    selectors = {"src": str(source)} if source else {}
    try:
        return netlink.route(
            "get", dst=str(destination), family=SOCKET_FAMILIES[destination.version], **selectors
        )[0]
    except NetlinkError:
        return None


def _address_of(entry: Any) -> Address:
    return ip_address(entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS"))


def _has_xdp(link: Any) -> bool:
    return link.get(("IFLA_XDP", "IFLA_XDP_ATTACHED")) not in (None, 0)


def offloads_tls(name: str) -> bool:
    with (
        contextlib.suppress(NoSuchDevice, NotSupportedError),
        contextlib.closing(IoctlEthtool(name)) as device,
    ):
        return any(on for feature, on, *_ in device.get_features() if feature == TLS_OFFLOAD)
    return False


def _describe(links: Mapping[int, Any], index: int, has_ipv4: bool) -> Interface:
    link = links[index]
    name, kind = link.get("IFLA_IFNAME"), link.get(("IFLA_LINKINFO", "IFLA_INFO_KIND"))
    port_of = link.get(("IFLA_LINKINFO", "IFLA_INFO_SLAVE_KIND"))
    master = link.get("IFLA_MASTER", 0) if port_of not in (None, "vrf") else 0
    bridge = links.get(master) if port_of == "bridge" else None
    carries_ip = link["ifi_type"] in _HOOKABLE_TYPES
    return Interface(
        name=name,
        up=bool(link["flags"] & _IFF_UP),
        hookable=carries_ip and not master,
        has_ipv4=has_ipv4,
        has_xdp=_has_xdp(link),
        is_veth=kind == "veth",
        mtu=link.get("IFLA_MTU"),
        carries_ip=carries_ip,
        master=master,
        bridge_mac=bytes.fromhex(bridge.get("IFLA_ADDRESS").replace(":", "")) if bridge else b"",
        leads_out=link.get("IFLA_LINK_NETNSID") is not None,
        offloads_tls=carries_ip and kind in (None, "bond") and offloads_tls(name),
    )
