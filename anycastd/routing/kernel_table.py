"""The routing table in which we keep what BIRD should announce. No rule leads a packet there.

BIRD learns from it, also when it starts, and whether or not we are running. A reboot empties it.

Rejected: a file for BIRD to include, since each `configure` would also apply the operator's
half-made edits, and a mistake there would stop us from withdrawing; and enabling protocols over its
socket, which a restart forgets and a `configure` undoes.
"""

import errno
import socket
import struct
from collections.abc import Mapping
from ipaddress import ip_network

from anycastd.core.health import Stance
from anycastd.core.services import Prefix
from anycastd.datapath import netlink
from anycastd.datapath.network import SOCKET_FAMILIES

NUMBER = 7473
# The route's "protocol" tells the filter in examples/bird.conf whether to prepend.
_PROTOCOLS = {Stance.ANNOUNCED: 74, Stance.PREPENDED: 73}

_ROUTE = struct.Struct("=BB3xBxB4x")  # family, prefix length, protocol, type
_NEW, _DELETE, _GET = 24, 25, 26
_CREATE_OR_REPLACE = 0x500
_DESTINATION, _TABLE = 1, 15
_BLACKHOLE = 6
_SOL_NETLINK, _STRICT_DUMPS = 270, 12
_IN_OUR_TABLE = netlink.pack(_TABLE, struct.pack("=I", NUMBER))


def read() -> dict[Prefix, Stance]:
    stances, found = {number: stance for stance, number in _PROTOCOLS.items()}, {}
    with netlink.connect(socket.NETLINK_ROUTE) as routes:
        routes.setsockopt(_SOL_NETLINK, _STRICT_DUMPS, 1)  # or all tables would come
        request = _ROUTE.pack(socket.AF_UNSPEC, 0, 0, _BLACKHOLE) + _IN_OUR_TABLE
        for answer in netlink.request(routes, _GET, netlink.DUMP, request, errno.ENOENT):
            _, length, protocol, _ = _ROUTE.unpack_from(answer)
            address = netlink.unpack(answer[_ROUTE.size :]).get(_DESTINATION)
            if address and protocol in stances:
                found[ip_network((address, length))] = stances[protocol]
    return found


def write(wanted: Mapping[Prefix, Stance | None]) -> dict[Prefix, Stance]:
    """Removes what is not named, and leaves what is None. Returns what the table then holds."""
    held = read()
    with netlink.connect(socket.NETLINK_ROUTE) as routes:
        for prefix in {*held, *wanted}:
            stance = wanted.get(prefix, Stance.WITHDRAWN)
            if stance is None or stance is held.get(prefix, Stance.WITHDRAWN):
                continue
            if stance is Stance.WITHDRAWN:
                kind, flags, protocol = _DELETE, 0, _PROTOCOLS[held.pop(prefix)]
            else:
                kind, flags, protocol = _NEW, _CREATE_OR_REPLACE, _PROTOCOLS[stance]
                held[prefix] = stance
            family = SOCKET_FAMILIES[prefix.version]
            body = _ROUTE.pack(family, prefix.prefixlen, protocol, _BLACKHOLE) + _IN_OUR_TABLE
            body += netlink.pack(_DESTINATION, prefix.network_address.packed)
            list(netlink.request(routes, kind, flags | netlink.ACKNOWLEDGE, body, errno.ESRCH))
    return held
