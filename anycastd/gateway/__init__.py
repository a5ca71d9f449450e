"""Inspection: a gateway sends traffic through appliances, over Geneve. docs/gateway.md has more."""

import contextlib
from pathlib import Path

from anycastd.config import Config, Gateway
from anycastd.part import Part


def part_for(cluster: Config, name: str, run_dir: Path, resources: contextlib.ExitStack) -> Part:
    if isinstance(cluster.host(name), Gateway):
        from anycastd.gateway.gateway import GatewayPart

        return GatewayPart(cluster, name, run_dir, resources)
    from anycastd.gateway.appliance import AppliancePart

    return AppliancePart(cluster, name, run_dir, resources)
