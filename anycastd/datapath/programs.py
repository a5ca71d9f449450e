"""Loads the eBPF programs and writes the tables of kernel/bpf/cluster.h."""

import errno
import functools
import operator
import secrets
import struct
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path

from anycastd.core import tunnel
from anycastd.core.services import Address, PortSet, Prefix, bitmap
from anycastd.datapath import counters, libbpf, requirements, site_maps
from anycastd.datapath.interface import Role
from anycastd.datapath.network import Network, namespace_cookie
from anycastd.datapath.policy_maps import PolicyMaps
from anycastd.datapath.tables import BpfTables
from anycastd.errors import Refusal, Unsupported

OBJECT_FILE = Path(__file__).with_name("hooks.bpf.o")
TC_HOOKS = (libbpf.TCX_INGRESS, libbpf.TCX_EGRESS)
NAMES = {
    libbpf.TCX_INGRESS: "anycastd_in",
    libbpf.TCX_EGRESS: "anycastd_out",
    libbpf.XDP: "anycastd_xdp",
}

# What running hooks know of live connections. New programs carry on with these.
_ADOPTED = (
    "announced",
    "arriving",
    "cookies_until",
    "counters",
    "handshakes",
    "just_closed",
    "learned",
    "ledger",
    "relayed",
    "secret",
    "syn_notes",
)

_MAX_LISTED = 8
_LISTED_PREFIX = struct.Struct("=16s16sII")
_STRANGER_KEY_BYTES = 40
_SETTINGS = struct.Struct(
    f"=Q32s16sI4s4sIIII2s?????BIIB?2x"
    f"{_MAX_LISTED * _LISTED_PREFIX.size}s{_STRANGER_KEY_BYTES}s8192s"
)
_SERVICE_KEY = struct.Struct("=II16s")
_SERVICE_END = struct.Struct("=16x16sH2sI")  # of a flow, with enum relay for the client's port
_UNSEEN = 0
_INDEX = struct.Struct("=I")
_PEER = struct.Struct("=16sIIIB??x")
_HOST = struct.Struct("=HHI")


class Programs:
    """The programs, in the kernel and configured but not attached."""

    def __init__(
        self,
        role: Role,
        *,
        daemon_forwards: bool = False,
        has_conntrack: bool,
        running: Mapping[str, libbpf.Map],
    ) -> None:
        self._role = role
        self._has_xdp = bool(role.node.xdp) and not daemon_forwards and not role.observes
        self._policies = PolicyMaps(role.view.services)
        ports_by_prefix = self._policies.sets_by_prefix
        all_ports = functools.reduce(operator.or_, role.view.services.ports_by_prefix.values())
        port_sets = {
            ports: index
            for index, ports in enumerate(
                dict.fromkeys([PortSet(all_ports), *ports_by_prefix.values()])
            )
        }
        if not OBJECT_FILE.exists():
            raise Unsupported(f"{OBJECT_FILE} is missing: install anycast-tcp again.")

        if running and not running.keys() >= set(_ADOPTED):
            raise Refusal("The hooks on this host are too old to take over: run teardown first.")

        with libbpf.ObjectFile(OBJECT_FILE) as file:
            sets = {prefix: port_sets[ports] for prefix, ports in ports_by_prefix.items()}
            settings = self._settings(daemon_forwards, has_conntrack, sets, all_ports)
            file.preset(".rodata.settings", settings)
            file.resize("services", len(ports_by_prefix))
            file.resize("port_sets", len(port_sets))
            self._policies.shape(file, port_sets, running)
            site_maps.shape(file, role, port_sets, running)
            senders = _senders(role)
            file.resize("peer_numbers", max(len(senders), 1))
            for name in _ADOPTED if running else ():
                file.reuse(running[name])
            if not self._has_xdp:
                file.leave_out(NAMES[libbpf.XDP])
            load(file)
            self.by_hook = {hook: file.program(NAMES[hook]) for hook in TC_HOOKS}
            self.xdp = file.program(NAMES[libbpf.XDP]) if self._has_xdp else None
            self.tables = BpfTables(file, role)
            self.rows = site_maps.DirectorTables(file)
            self.ledger = file.map("ledger")
            self._counters = file.map("counters")
            self._relayed = file.map("relayed")
            self._peers = file.map(".data.peers")
            self._host = file.map(".data.host")

            if not running:
                file.map("secret").put(0, secrets.token_bytes(file.map("secret").value_size))
            for each, index in port_sets.items():
                file.map("port_sets").put(index, bitmap(each.ports))
            self._policies.fill(file, port_sets)
            for prefix, index in sets.items():
                key = _SERVICE_KEY.pack(
                    32 + prefix.prefixlen, prefix.version, prefix.network_address.packed
                )
                file.map("services").put(key, _INDEX.pack(index))
            site_maps.fill(file, role, port_sets)
            for address, number in senders.items():
                file.map("peer_numbers").put(_padded(address), _INDEX.pack(number))
            # So that either program alone leads the next daemon to all of them.
            for program in self.by_hook.values():
                for name in _ADOPTED:
                    program.hold(file.map(name))

    def follow(self, network: Network, *, filters_reverse_path: bool = False) -> None:
        role, peers = self._role, bytearray(self._peers.value_size)
        for number, mtu in role.path_mtus(network).items():
            peer = role.peers[number]
            way = peer.address.packed, True, network.routes.get(peer.address, 0), mtu
            kind = peer.slot, role.is_inside(peer), peer.directs
            _PEER.pack_into(peers, number * _PEER.size, *way, *kind)
        self._peers.put(0, bytes(peers))
        self.tables.tunnel_interfaces = set(network.routes.values())
        self._host.put(0, _HOST.pack(*role.largest_mss(network), filters_reverse_path))

    def counters(self) -> dict[str, int]:
        return {name: self._counters.sum_over_cpus(i) for i, name in enumerate(counters.BPF)}

    def queued(self) -> int:
        return self._counters.sum_over_cpus(counters.BPF.index("queued"))

    def relayed(self) -> list[tuple[Address, int]]:
        return [
            (ip_address(address[: 4 if family == 4 else 16]), int.from_bytes(port))
            for address, kind, port, family in map(_SERVICE_END.unpack, self._relayed.keys())
            if kind == _UNSEEN
        ]

    def _settings(
        self,
        daemon_forwards: bool,
        has_conntrack: bool,
        port_sets: Mapping[Prefix, int],
        all_ports: int,
    ) -> bytes:
        role = self._role
        listed = (
            _LISTED_PREFIX.pack(
                prefix.network_address.packed,
                prefix.netmask.packed,
                prefix.version,
                port_sets[prefix],
            )
            for prefix in sorted(port_sets, key=lambda prefix: -prefix.prefixlen)[:_MAX_LISTED]
        )
        return _SETTINGS.pack(
            namespace_cookie(),
            role.geneve_keys,
            role.node.local_address.packed,
            role.tunnel_family,
            *(key.to_bytes(4) for key in role.gre_keys),
            role.node.slot,
            role.config.plan.range_bits,
            daemon_forwards,
            has_conntrack,
            role.config.geneve_port.to_bytes(2),
            role.config.encapsulation == "geneve",
            "gre" in role.accepted,
            "geneve" in role.accepted,
            role.observes,
            self._has_xdp,
            tunnel.overhead([role.config.encapsulation], role.tunnel_family),
            len(port_sets),
            role.config.flood_rate,
            self._policies.any_policy,
            self._policies.is_mixed,
            b"".join(listed),
            secrets.token_bytes(_STRANGER_KEY_BYTES),
            bitmap(all_ports),
        )


def _senders(role: Role) -> dict[Address, int]:
    """The number of the peer behind each address."""
    return {
        address: number
        for number, peer in role.peers.items()
        for address in (peer.address, *((role.is_inside(peer) and peer.sources) or ()))
    }


def _padded(address: Address) -> bytes:
    return address.packed.ljust(16, b"\0")


def load(file: libbpf.ObjectFile) -> None:
    try:
        file.load()
    except OSError as error:
        if error.errno == errno.EPERM:
            raise requirements.not_permitted() from None
        raise Unsupported(
            f"The kernel rejected the eBPF programs ({error.strerror}): "
            "run again with --verbose and report what it prints."
        ) from None
