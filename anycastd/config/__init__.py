"""The cluster file, which is the same on every node."""

from anycastd.config.changes import differences, for_homing
from anycastd.config.check import Check
from anycastd.config.model import (
    Appliance,
    Config,
    Endpoint,
    Gateway,
    Node,
    Routing,
    ServiceEntry,
    Site,
    own_names,
)
from anycastd.config.reader import load, load_with_any_keys
from anycastd.config.tables import ConfigError

__all__ = [
    "Appliance",
    "Check",
    "Config",
    "ConfigError",
    "Endpoint",
    "Gateway",
    "Node",
    "Routing",
    "ServiceEntry",
    "Site",
    "differences",
    "for_homing",
    "load",
    "load_with_any_keys",
    "own_names",
]
