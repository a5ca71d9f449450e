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
        self, packets: list[bytes], slot: int | None, is_translated: bool, cut_at: int | None = None
    ) -> None:
        """Forwards them to the slot that the hooks chose, or else asks."""
        for packet in packets if slot is None else self._sender.forward_most(slot, packets):
            self._take_one(packet, slot, is_translated, may_be_cut=len(packet) == cut_at)

    def take_queued(self, packets: list[bytes], slot: int | None, is_translated: bool) -> None:
        self.take(packets, slot, is_translated, cut_at=MAX_INNER_LENGTH)

    def _take_one(
        self, packet: bytes, slot: int | None, is_translated: bool, *, may_be_cut: bool
    ) -> None:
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
