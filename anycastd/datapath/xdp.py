"""The XDP stage, on the interfaces that a node names. Without it, tc does the same work."""

import errno
import logging
from collections.abc import Collection

from anycastd.datapath import hooks
from anycastd.datapath.libbpf import XDP, Program
from anycastd.datapath.network import Network

log = logging.getLogger(__name__)

_IS_TAKEN = "another XDP program is there"
_REASONS = {
    errno.EOPNOTSUPP: "its driver has no XDP, or none with these offloads",
    errno.EBUSY: _IS_TAKEN,
    errno.EEXIST: _IS_TAKEN,
}


class XdpStage:
    def __init__(self, program: Program | None, names: Collection[str]) -> None:
        self._program, self._names = program, names
        # Each is tried once: a driver may take the link down to try, which brings us here again.
        self._tried: set[int] = set()

    def install(self, network: Network) -> None:
        """Takes the stage off where it is no longer wanted."""
        # libbpf lists all interfaces to ask about one, so it is not asked about each.
        taken = {index for index, each in network.interfaces.items() if each.has_xdp}
        hooks.detach(XDP, taken - self._wanted(network))
        self._tried = set()
        for name in set(self._names) - {each.name for each in network.interfaces.values()}:
            log.warning("There is no interface %s for XDP yet.", name)

    def follow(self, network: Network) -> None:
        wanted = self._wanted(network)
        for index in wanted - self._tried:
            assert self._program
            try:
                hooks.attach(self._program, XDP, [index])
            except OSError as error:
                reason = _REASONS.get(error.errno or 0, error.strerror)
                name = network.interfaces[index].name
                log.warning("XDP cannot be used on %s (%s), so tc forwards there.", name, reason)
        self._tried = wanted

    def _wanted(self, network: Network) -> set[int]:
        named = (index for index, each in network.interfaces.items() if each.name in self._names)
        return set(named) if self._program else set()
