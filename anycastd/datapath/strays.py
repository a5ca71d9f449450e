"""What the daemon does with a stray that the hooks have handed over."""

from collections import Counter

from anycastd.core.flows import LaterFragment, read_stray
from anycastd.core.segment import BadPacket, parse_headers
from anycastd.core.tunnel import MAX_INNER_LENGTH
from anycastd.datapath.interface import Listener
from anycastd.datapath.sender import Sender


class StrayTaker:
    listener: Listener  # set when the datapath begins to serve

    def __init__(self, sender: Sender, counters: Counter[str]) -> None:
        self._sender = sender
        self._counters = counters

    def take(
        self, packet: bytes, slot: int | None, is_translated: bool, *, may_be_cut: bool = False
    ) -> None:
        """Forwards it to the slot that the hooks chose, or else asks."""
        try:
            if slot is None:
                stray = read_stray(packet, may_be_cut=may_be_cut)
                self.listener.on_stray(stray._replace(is_translated=is_translated))
            elif may_be_cut and parse_headers(packet).end > len(packet):
                self._sender.forward(slot, packet + b"\0")  # which is too big for any tunnel
            else:
                self._sender.forward(slot, packet)
        except LaterFragment:  # its retransmission will find the owner announced
            self._counters["dropped_fragment"] += 1
        except BadPacket:
            self._counters["dropped_malformed"] += 1

    def take_queued(self, packets: list[bytes], slot: int | None, is_translated: bool) -> None:
        for packet in packets if slot is None else self._sender.forward_most(slot, packets):
            self.take(packet, slot, is_translated, may_be_cut=len(packet) == MAX_INNER_LENGTH)
