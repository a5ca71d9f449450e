"""What `check` and `status` print for a person."""

from collections.abc import Mapping, Sequence
from typing import Any

from anycastd.config import Config
from anycastd.core.ranges import Span
from anycastd.core.services import Service


def range_plan(config: Config) -> str:
    plan = config.plan
    nodes = [
        (
            str(node.slot),
            node.name,
            str(node.address),
            _span(plan.home_range(node.slot)),
            _span(plan.start_window(node.slot)),
            f"{plan.high_water(node.slot):08x}",
        )
        for node in sorted(config.nodes, key=lambda node: node.slot)
    ]
    services = [(_address(s), _ports(s), s.name or "") for s in config.services]
    return "\n\n".join(
        [
            f"{plan.slots} slots of {len(plan.home_range(0)) >> 20} MiB, {len(nodes)} in use. "
            f"An ISN keeps {plan.entropy_bits} unpredictable bits, and a connection\n"
            f"sends at least {plan.bytes_before_high_water >> 20} MiB before the high-water mark "
            f"and {plan.bytes_at_home >> 20} MiB before it leaves its range.",
            _table([("SLOT", "NODE", "ADDRESS", "HOME RANGE", "START WINDOW", "MARK"), *nodes]),
            _table([("SERVICE", "PORTS", "NAME"), *services]),
        ]
    )


def status(report: Mapping[str, Any]) -> str:
    summary = [
        ("node", f"{report['node']} (slot {report['slot']})"),
        ("ready", "yes" if report["ready"] else "no"),
        ("synced", "yes" if report["synced"] else "no"),
        ("datapath", report["datapath"]),
        ("interfaces", ", ".join(report["interfaces"])),
        ("tunnel", f"{report['encapsulation']}, MTU {report['tunnel_mtu']}"),
        ("announced", str(report["announced"])),
        ("learned", str(report["learned"])),
    ]
    peers = [
        (p["name"], str(p["slot"]), p["address"], p["state"], p["problem"] or "")
        for p in report["peers"]
    ]
    counters = [(name, f"{value:,}") for name, value in report["counters"].items() if value]
    parts = [_table(summary)]
    if peers:
        parts.append(_table([("PEER", "SLOT", "ADDRESS", "STATE", ""), *peers]))
    if relayed := [(end["address"], str(end["port"])) for end in report["relayed"]]:
        parts.append(_table([("RELAYED, SO NOT RESCUED", "PORT"), *relayed]))
    if counters:
        parts.append(_table([("COUNTER", "VALUE"), *counters]))
    return "\n\n".join(parts)


def _span(span: Span) -> str:
    return f"{span.first:08x}-{span.last:08x}"


def _address(service: Service) -> str:
    prefix = service.prefix
    return str(prefix.network_address if prefix.num_addresses == 1 else prefix)


def _ports(service: Service) -> str:
    return ", ".join(f"{p[0]}-{p[-1]}" if len(p) > 1 else str(p[0]) for p in service.ports)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
