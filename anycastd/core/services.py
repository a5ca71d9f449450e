"""Which addresses and ports are ours to look after."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from itertools import pairwise

Address = IPv4Address | IPv6Address
Prefix = IPv4Network | IPv6Network


@dataclass(frozen=True)
class Service:
    prefix: Prefix
    ports: tuple[range, ...]
    name: str | None = None

    @property
    def address_text(self) -> str:
        return str(self.prefix.network_address if self.prefix.num_addresses == 1 else self.prefix)

    @property
    def ports_text(self) -> str:
        return ", ".join(f"{p[0]}-{p[-1]}" if len(p) > 1 else str(p[0]) for p in self.ports)


class ServiceTable:
    """Services as a longest-prefix match. Where they overlap, their ports add up."""

    def __init__(self, services: Iterable[Service]) -> None:
        own: dict[Prefix, int] = {}
        for service in services:
            for ports in service.ports:
                bits = (1 << ports.stop) - (1 << ports.start)
                own[service.prefix] = own.get(service.prefix, 0) | bits

        # For each prefix, a number with one bit for each port.
        self.ports_by_prefix = dict(own)
        for prefix in own:
            for other, bits in own.items():
                if other.prefixlen < prefix.prefixlen and prefix.network_address in other:
                    self.ports_by_prefix[prefix] |= bits

        # By address length, then by the number of host bits (fewest first), then by network.
        self._levels: dict[int, dict[int, dict[int, bytes]]] = {4: {}, 16: {}}
        for prefix in sorted(own, key=lambda prefix: -prefix.prefixlen):
            host_bits = prefix.max_prefixlen - prefix.prefixlen
            level = self._levels[prefix.max_prefixlen // 8].setdefault(host_bits, {})
            level[int(prefix.network_address) >> host_bits] = bitmap(self.ports_by_prefix[prefix])

    @property
    def families(self) -> set[int]:
        return {prefix.version for prefix in self.ports_by_prefix}

    def disjoint_ranges(self) -> Iterator[tuple[Address, Address, int]]:
        """The same table as first address, last address and ports, sorted, IPv4 first."""
        for version, kind in ((4, IPv4Address), (6, IPv6Address)):
            spans = {
                (int(prefix[0]), int(prefix[-1]) + 1): ports
                for prefix, ports in self.ports_by_prefix.items()
                if prefix.version == version
            }
            # Prefixes nest or are apart, so the innermost is the last to have begun.
            waiting = sorted(spans, key=lambda span: (-span[0], span[1]))
            entered: list[tuple[int, int]] = []
            for start, stop in pairwise(sorted({edge for span in spans for edge in span})):
                while entered and entered[-1][1] <= start:
                    entered.pop()
                while waiting and waiting[-1][0] == start:
                    entered.append(waiting.pop())
                if entered:
                    yield kind(start), kind(stop - 1), spans[entered[-1]]

    def covers(self, address: bytes, port: int) -> bool:
        number = int.from_bytes(address)
        for host_bits, networks in self._levels[len(address)].items():
            if ports := networks.get(number >> host_bits):
                return has_port(ports, port)
        return False


def first_host(prefix: Prefix) -> Address:
    return prefix[prefix.num_addresses > 2]


def endpoint(address: Address, port: int) -> str:
    return f"{address}:{port}" if address.version == 4 else f"[{address}]:{port}"


def bitmap(ports: int) -> bytes:
    return ports.to_bytes(65536 // 8, "little")


def has_port(ports: bytes, port: int) -> bool:
    return bool(ports[port >> 3] >> (port & 7) & 1)
