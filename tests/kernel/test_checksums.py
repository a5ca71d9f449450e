"""Every rewrite at ingress keeps both the packet's checksums and a NIC's sum over it right."""

import pytest
from bench import CHECKSUM_COMPLETE, KEY, REDIRECT, Bench
from scapy.layers.inet import TCP
from scapy.layers.l2 import GRE
from sockets import PLAN, listen
from wire import Puppet, ip


@pytest.mark.parametrize("outer", [4, 6])
@pytest.mark.parametrize("data", [b"", b"odd"])
def test_wrapping_unwrapping_and_retiring(lab, paris, family, outer, data):
    bench = Bench(paris, outer)
    listener = listen(paris, family)
    window = PLAN.start_window(1)
    puppet = next(
        p for p in (Puppet(lab, family, n) for n in range(1024, 1034)) if p.syn().seq not in window
    )
    final_ack = puppet.ack(0, data)

    final_ack[TCP].ack = 5
    assert bench.run(final_ack, family, CHECKSUM_COMPLETE).verdict == REDIRECT

    final_ack[TCP].ack = window.first + puppet.synack.seq % len(window) + 1
    wrapped = ip(str(bench.peer), str(bench.local)) / GRE(key_present=1, key=KEY) / final_ack
    result = bench.run(wrapped, outer, CHECKSUM_COMPLETE)
    expected = puppet.segment("R", puppet.isn + 1)
    # No verdict to check: on the bench a packet cannot be assigned to a socket.
    assert result.packet[: len(expected)] == bytes(expected)
    listener.close()
