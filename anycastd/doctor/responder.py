"""The doctor on a host that answers DNS."""

from collections.abc import Iterator, Mapping
from typing import Any

from anycastd import steering
from anycastd.config.steering_model import Steering
from anycastd.doctor.findings import Finding, failed, ok, warning
from anycastd.errors import Refusal


def look(settings: Steering, status: Mapping[str, Any] | None) -> Iterator[Finding]:
    try:
        steering.require_extra()
        steering.check_sources(settings)
        yield ok("steering", "Its libraries, tables and functions load.")
    except Refusal as refusal:
        yield failed("steering", str(refusal), "Mend that first.")
    for profile in status["steering"]["profiles"] if status and status["steering"] else ():
        for each in profile["endpoints"]:
            if each["problem"] and each["state"] == profile["state"] == "enabled":
                subject = f"endpoint {each['name']} of {profile['name']}"
                yield warning(subject, f"It is unhealthy: {each['problem']}.", "")
