"""A cluster in the form that the module takes."""

import socket

from anycastd.core import gre
from anycastd.core.services import bitmap
from anycastd.datapath import firewall, tcprst
from anycastd.datapath.gre_device import GreDevice
from anycastd.datapath.interface import Role


def describe(
    role: Role, tunnel: GreDevice, mtu: int, flags: tcprst.Flag, note: bytes
) -> tcprst.Config:
    config = tcprst.Config(
        version=tcprst.VERSION,
        flags=flags,
        slots=role.config.slots,
        slot=role.node.slot,
        mss_ipv4=gre.largest_mss(mtu, role.tunnel_family, 4),
        mss_ipv6=gre.largest_mss(mtu, role.tunnel_family, 6),
        local=tuple(role.node.local_address.packed),
        keys=(socket.htonl(role.tunnel_key), socket.htonl(role.tunnel_keys[-1])),
        device_key=socket.htonl(tunnel.key),
        device_ifindex=tunnel.ifindex,
        tunnel_family=role.tunnel_family,
        queue_number=firewall.QUEUE_NUMBER,
        note=note,
    )
    port_sets: dict[int, int] = {}
    services = []
    for first, last, ports in role.view.services.disjoint_ranges():
        index = port_sets.setdefault(ports, len(port_sets))
        services.append(tcprst.SERVICE.pack(first.packed, last.packed, index, first.version))
    peers = [tcprst.PEER.pack(peer.address.packed, slot) for slot, peer in role.peers.items()]
    config.attach(services, list(map(bitmap, port_sets)), peers)
    return config
