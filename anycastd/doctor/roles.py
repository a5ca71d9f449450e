"""The doctor on a host that is no node."""

from collections.abc import Iterator, Mapping
from typing import Any

from anycastd.config import Appliance, Config, Gateway
from anycastd.datapath import network
from anycastd.doctor.findings import Finding, failed, ok, warning
from anycastd.errors import Refusal
from anycastd.gateway import appliance, gateway_maps, hooked


def look(
    cluster: Config, host: Gateway | Appliance, status: Mapping[str, Any] | None
) -> Iterator[Finding]:
    try:
        hooked.require_kernel()
        yield ok("kernel", "It has tcx.")
    except Refusal as refusal:
        yield Finding.of("kernel", refusal)
    pool = cluster.appliances_of(host) if isinstance(host, Gateway) else []
    found = network.survey(host.address, [each.address for each in pool])
    if not found.has_local_address:
        yield failed("address", f"{host.address} is not on this host.", "Check --node.")
    problems = (
        gateway_maps.problems(host, pool, found)
        if isinstance(host, Gateway)
        else appliance.problems()
    )
    yield from [Finding.of("network", Refusal(each)) for each in problems] or [
        ok("network", "Its interfaces and routes are in order.")
    ]
    if not status:
        yield warning("daemon", "None answers.", "Start it with `anycastd run`.")
    for each in status["gateway"]["appliances"] if status and status["gateway"] else ():
        subject = f"appliance {each['name']}"
        if each["healthy"]:
            yield ok(subject, "It passes its check.")
        else:
            yield failed(subject, f"It is unhealthy: {each['problem']}.", "Look at that host.")
