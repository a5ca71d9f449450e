"""Reads a cluster file, and finds all of its mistakes in one pass."""

import codecs
import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anycastd import keyfile
from anycastd.config import values
from anycastd.config.model import Config, Node
from anycastd.core.ranges import SLOT_COUNTS, RangePlan
from anycastd.core.services import Service
from anycastd.errors import Refusal

MAX_FILE_LENGTH = 1 << 20
MAX_SERVICES = 1024

_THIN_ENTROPY = 23  # bits

_KEYS: Mapping[str, Mapping[str, Callable[[object], object]]] = {
    "cluster": {
        "key_file": values.text,
        "second_key_file": values.text,
        "slots": values.slots,
        "reset_hold": values.seconds,
        "tunnel_mtu": values.mtu,
        "encapsulation": values.encapsulation,
        "second_encapsulation": values.encapsulation,
        "geneve_port": values.port,
        "sync_port": values.port,
    },
    "service": {
        "address": values.prefix,
        "ports": values.ports,
        "name": values.name,
        "strategy": values.strategy,
    },
    "node": {
        "name": values.name,
        "slot": values.slot,
        "address": values.address,
        "bind": values.address,
    },
}
_REQUIRED = {
    "cluster": ("key_file",),
    "service": ("address", "ports"),
    "node": ("name", "slot", "address"),
}


class ConfigError(Refusal):
    def __init__(self, path: Path, mistakes: list[str]) -> None:
        self.mistakes = mistakes
        count = "1 mistake" if len(mistakes) == 1 else f"{len(mistakes)} mistakes"
        super().__init__("\n  ".join([f"{path} has {count}:", *mistakes]))


@dataclass
class _Table:
    """The values of one table that could be read, and those that could not."""

    place: str
    good: dict[str, Any] = field(default_factory=dict)
    bad: set[str] = field(default_factory=set)


def load(path: Path) -> Config:
    reader = _Reader()
    document = _read_document(path)
    for key in document:
        if key not in _KEYS:
            reader.unknown("top of the file", key, _KEYS)
    cluster = reader.cluster(document.get("cluster", {}))
    services = reader.tables("service", document.get("service"))
    nodes = reader.tables("node", document.get("node"))
    reader.check_services(services)
    reader.check_nodes(cluster, services, nodes)
    reader.check_entropy(cluster, nodes)
    if cluster.good.get("reset_hold", 1) < 1:
        reader.warnings.append(
            "With a reset_hold under 1, a few lost probes are enough to reset live connections."
        )
    secrets = []
    for key in ("key_file", "second_key_file"):
        if key in cluster.good:
            cluster.good[key] = path.parent / cluster.good[key]
            secrets.append(reader.secret(key, cluster.good[key]))
    if len(secrets) == 2 and secrets[0] and secrets[0] == secrets[1]:
        reader.warnings.append("second_key_file holds the same key as key_file, so it adds none.")
    if reader.mistakes:
        raise ConfigError(path, reader.mistakes)
    return Config(
        services=tuple(
            Service(table.good["address"], table.good["ports"], table.good.get("name"))
            for table in services
        ),
        nodes=tuple(Node(**table.good) for table in nodes),
        secrets=tuple(filter(None, secrets)) if all(secrets) else (),
        warnings=tuple(reader.warnings),
        **cluster.good,
    )


def _read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_LENGTH + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_FILE_LENGTH:
        raise ConfigError(path, ["it is larger than 1 MiB, so it cannot be a cluster file"])
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(path, [f"line {line} is not UTF-8: save the file as UTF-8"]) from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        mistake = f"it is not valid TOML: {error}"
        if place := re.search(r"at line (\d+)", mistake):
            # In ASCII, to show up what only looks like a space or a quote.
            mistake += ": " + ascii(text.split("\n")[int(place[1]) - 1][:80])
        raise ConfigError(path, [mistake]) from None


class _Reader:
    def __init__(self) -> None:
        self.mistakes: list[str] = []
        self.warnings: list[str] = []

    def wrong(self, table: _Table, key: str, problem: str) -> None:
        self.mistakes.append(f"{table.place}, {key}: {problem}")

    def unknown(self, place: str, key: str, known: Collection[str]) -> str | None:
        """Returns the key that was probably meant."""
        nearest = next(iter(difflib.get_close_matches(key.lower(), known, n=1)), None)
        homes = [_heading(kind) for kind, keys in _KEYS.items() if key in keys]
        if homes:
            nearest, remedy = None, f"it belongs under {' or '.join(homes)}"
        elif nearest:
            remedy = f"did you mean {nearest!r}?"
        else:
            remedy = f"the known ones are {', '.join(known)}"
        self.mistakes.append(f"{place}: unknown key {key!r}; {remedy}")
        return nearest

    def table(self, kind: str, place: str, written: dict[str, object]) -> _Table:
        table = _Table(place)
        meant = set()
        for key, value in written.items():
            if key not in _KEYS[kind]:
                meant.add(self.unknown(place, key, _KEYS[kind]))
                continue
            try:
                table.good[key] = _KEYS[kind][key](value)
            except ValueError as error:
                table.bad.add(key)
                self.wrong(table, key, str(error))
        for key in _REQUIRED[kind]:
            if key not in written and key not in meant:
                self.mistakes.append(f"{place}: the key {key!r} is missing; add it")
        return table

    def cluster(self, written: object) -> _Table:
        if isinstance(written, dict):
            return self.table("cluster", "[cluster]", written)
        self.mistakes.append("cluster: write it once, as [cluster] with single brackets")
        return _Table("[cluster]", bad=set(_KEYS["cluster"]))

    def tables(self, kind: str, written: object) -> list[_Table]:
        heading = _heading(kind)
        if not written:
            self.mistakes.append(f"there is no {heading}: add at least one")
            return []
        if not isinstance(written, list) or not all(isinstance(item, dict) for item in written):
            self.mistakes.append(f"{kind}: write each as {heading}, with double brackets")
            return []
        result = []
        for number, item in enumerate(written, 1):
            name = item.get("name")
            label = f" ({name})" if name and isinstance(name, str) and name.isprintable() else ""
            result.append(self.table(kind, f"{heading} {number}{label}", item))
        return result

    def require_unique(self, tables: list[_Table], key: str) -> None:
        holders: dict[object, _Table] = {}
        for table in tables:
            if key in table.good:
                first = holders.setdefault(table.good[key], table)
                if first is not table:
                    self.wrong(table, key, f"{first.place} has the same; each needs its own")

    def check_services(self, services: list[_Table]) -> None:
        if len(services) > MAX_SERVICES:
            self.mistakes.append(
                f"there are {len(services)} services, over the limit of {MAX_SERVICES}: "
                "merge neighbouring addresses into prefixes"
            )
        self.require_unique(services, "name")

    def check_nodes(self, cluster: _Table, services: list[_Table], nodes: list[_Table]) -> None:
        for key in ("name", "slot", "address"):
            self.require_unique(nodes, key)
        slots = 256 if "slots" in cluster.bad else cluster.good.get("slots", Config.slots)
        prefixes = [table.good["address"] for table in services if "address" in table.good]
        family = next((n.good["address"].version for n in nodes if "address" in n.good), None)
        for node in nodes:
            if node.good.get("slot", 0) >= slots:
                self.wrong(node, "slot", f"with {slots} slots, choose one from 0 to {slots - 1}")
            for key in ("address", "bind"):
                if (address := node.good.get(key)) is None:
                    continue
                if family and address.version != family:
                    self.wrong(node, key, f"the first node has IPv{family}, so all nodes need it")
                if any(address in prefix for prefix in prefixes):
                    self.wrong(node, key, f"{address} is a service's; give the node's unicast one")

    def check_entropy(self, cluster: _Table, nodes: list[_Table]) -> None:
        plan = RangePlan(cluster.good.get("slots", Config.slots))
        if plan.entropy_bits > _THIN_ENTROPY:
            return
        needed = max((node.good.get("slot", 0) for node in nodes), default=0) + 1
        enough = max(Config.slots, min(count for count in SLOT_COUNTS if count >= needed))
        self.warnings.append(
            f"With {plan.slots} slots an ISN keeps only {plan.entropy_bits} unpredictable bits, "
            f"and one blind guess in {plan.guesses_for_a_cookie:,} forges a SYN cookie. "
            + (
                f"These nodes would fit in {enough} slots."
                if enough < plan.slots
                else "Let no service trust a client for its address alone."
            )
        )

    def secret(self, key: str, path: Path) -> bytes | None:
        try:
            secret = keyfile.read(path)
        except keyfile.KeyForbidden:
            self.warnings.append(f"This user may not read {path}, so it was not checked.")
            return None
        except Refusal as error:
            self.mistakes.append(f"[cluster], {key}: {str(error).rstrip('.')}")
            return None
        if keyfile.is_exposed(path):
            self.warnings.append(f"Other users have access to {path}: chmod it to 600.")
        return secret


def _heading(kind: str) -> str:
    return "[cluster]" if kind == "cluster" else f"[[{kind}]]"
