"""What the daemon does with a stray that the hooks have handed over."""

from collections import Counter

from anycastd.core import gre
from anycastd.core.flows import read_stray
from anycastd.core.segment import BadPacket, parse_datagram
from anycastd.datapath.interface import Listener
from anycastd.datapath.sender import Sender


class StrayTaker:
    listener: Listener  # set when the datapath begins to serve

    def __init__(self, sender: Sender, counters: Counter[str]) -> None:
        self._sender = sender
        self._counters = counters

    def take(self, packet: bytes, slot: int | None, *, may_be_cut: bool = False) -> None:
        """Forwards it to the slot that the hooks chose, or else asks."""
        try:
            if slot is None:
                self.listener.on_stray(read_stray(packet, may_be_cut=may_be_cut))
                return
            if may_be_cut:
                parse_datagram(packet)
            self._sender.forward(slot, packet)
        except BadPacket:
            self._counters["dropped_malformed" if slot is None else "dropped_too_big"] += 1

    def take_queued(self, packet: bytes, slot: int | None) -> None:
        self.take(packet, slot, may_be_cut=len(packet) == gre.MAX_INNER_LENGTH)
