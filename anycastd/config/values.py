"""A parser for each kind of value. Its ValueError says what is wrong and what to write."""

import contextlib
import ipaddress
import re
from collections.abc import Collection

from anycastd.core.ranges import SLOT_COUNTS
from anycastd.core.services import Address, Prefix
from anycastd.core.tunnel import HEADER_LENGTHS

_MAX_NAME_LENGTH = 63


def show(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else repr(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{show(value)} is not text: put it in quotes")
    if not value.strip():
        raise ValueError("it is empty: write a value between the quotes")
    if not re.sub("[\u200c\u200d]", "", value).isprintable():  # joiners are part of some scripts
        raise ValueError(f"{show(value)} holds a control character: remove it")
    return value.strip()


def name(value: object) -> str:
    if len(result := text(value)) > _MAX_NAME_LENGTH:
        raise ValueError(f"a name has at most {_MAX_NAME_LENGTH} characters")
    return result


def whole_number(value: object, least: int, most: int) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,10}\s*", value):
        value = int(value)
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{show(value)} is not a whole number from {least} to {most}")
    return value


def port(value: object) -> int:
    return whole_number(value, 1, 65535)


def slot(value: object) -> int:
    return whole_number(value, 0, SLOT_COUNTS[-1] - 1)


def slots(value: object) -> int:
    with contextlib.suppress(ValueError):
        if (count := whole_number(value, 2, 256)) in SLOT_COUNTS:
            return count
    raise ValueError(f"{show(value)} is not one of {', '.join(map(str, SLOT_COUNTS))}")


def mtu(value: object) -> int:
    return whole_number(value, 576, 65535)


def seconds(value: object) -> float:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            if 0 < float(value) <= 3600:
                return float(value)
    raise ValueError(f"{show(value)} is not a number of seconds above 0 and up to 3600")


def encapsulation(value: object) -> str:
    return _one_of(HEADER_LENGTHS, value)


def strategy(value: object) -> str:
    return _one_of(["sequence"], value)


def _one_of(choices: Collection[str], value: object) -> str:
    if (choice := text(value).lower()) not in choices:
        written = " or ".join(f'"{each}"' for each in choices)
        raise ValueError(f"this version has no {show(value)}: write {written}")
    return choice


def ports(value: object) -> tuple[range, ...]:
    items = value if isinstance(value, list) else [value]
    if not items:
        raise ValueError("the list is empty: name at least one port, as in [80, 443]")
    result, wrong = [], []
    for item in items:
        try:
            result.append(_port_range(item))
        except ValueError:
            wrong.append(show(item))
    if wrong:
        raise ValueError(
            f"cannot read {', '.join(wrong)}: write ports from 1 to 65535 and rising ranges, "
            'as in [80, "8000-8100"]'
        )
    return tuple(result)


def _port_range(item: object) -> range:
    first, last = item.split("-") if isinstance(item, str) and "-" in item else (item, item)
    if result := range(port(first), port(last) + 1):
        return result
    raise ValueError


def prefix(value: object) -> Prefix:
    try:
        interface = ipaddress.ip_interface(text(value))
    except ValueError:
        raise ValueError(
            f'{show(value)} is no IP address or prefix: write one as in "198.51.100.25", '
            '"198.51.100.0/24" or "2001:db8::25"'
        ) from None
    _require_unicast(interface.ip, value)
    if interface.ip != interface.network.network_address:
        raise ValueError(
            f'{show(value)} is ambiguous: write "{interface.ip}" for the one address, '
            f'or "{interface.network}" for the whole prefix'
        )
    return interface.network


def address(value: object) -> Address:
    try:
        result = ipaddress.ip_address(text(value))
    except ValueError:
        raise ValueError(
            f'{show(value)} is no IP address: write one as in "10.0.1.2" or "2001:db8::2", '
            "with no host name, prefix length or port"
        ) from None
    _require_unicast(result, value)
    return result


def _require_unicast(parsed: Address, value: object) -> None:
    if parsed.version == 6 and parsed.ipv4_mapped:
        raise ValueError(f'{show(value)} is an IPv4 address: write "{parsed.ipv4_mapped}"')
    if (
        parsed.is_unspecified
        or parsed.is_multicast
        or parsed.is_loopback
        or str(parsed) == "255.255.255.255"
        or "%" in str(value)
        or (parsed.version == 6 and parsed.is_link_local)
    ):
        raise ValueError(f"{show(value)} is not an address to which other machines can route")
