"""The cluster file, which is the same on every node."""

from anycastd.config.model import Config, Node
from anycastd.config.reader import ConfigError, load

__all__ = ["Config", "ConfigError", "Node", "load"]
