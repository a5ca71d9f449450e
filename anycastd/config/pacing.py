"""The checks that one host makes of many others."""

from dataclasses import replace
from typing import Any

from anycastd.config.check import Check
from anycastd.config.tables import Reader, Table

USUAL_PORTS = {"http": 80, "https": 443}

# Two failures in a row take a host out within 0.75 s, whether it refuses or is silent.
_CHECK: dict[str, Any] = {"interval": 0.25, "timeout": 0.25, "rise": 2, "fall": 2}
# Most of a core. Checks that a daemon cannot keep up with would time out, and all hosts fail.
_MOST_CHECKS_A_SECOND = {"tcp": 2000, "http": 800, "https": 80}


def least_interval(kind: str, count: int) -> float:
    return count / _MOST_CHECKS_A_SECOND[kind]


def paced(reader: Reader, fields: dict[str, Any], count: int, complaint: str) -> Check:
    """As often as the fields say, or as a daemon can check so many hosts."""
    check = Check(**_CHECK | fields)
    least = least_interval(check.type, count)
    if least > check.interval:
        reader.warnings.append(
            f"{complaint} for a {check.type} check every {check.interval:g} s, "
            f"so each gets one every {least:.3g} s."
        )
    return replace(check, interval=max(check.interval, least))


def settle_port(reader: Reader, check: Table | None) -> None:
    """Of a check that has no service to take one from."""
    if check and check.good.get("type") == "tcp":
        reader.require(check, "port")
    elif check and "type" in check.good:
        check.good.setdefault("port", USUAL_PORTS[check.good["type"]])
