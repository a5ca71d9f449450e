"""What `bpf-queue` is held against: the obvious forwarder, on netfilterqueue and struct.

Run as a program, with the address of the peer on slot 0.
"""

import socket
import struct
import sys

from netfilterqueue import NetfilterQueue, Packet


def main(peer: str) -> None:
    family, ethertype = (socket.AF_INET6, 0x86DD) if ":" in peer else (socket.AF_INET, 0x0800)
    tunnel, peers = socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_GRE), {0: (peer, 0)}

    def forward(packet: Packet) -> None:
        data = packet.get_payload()
        packet.drop()
        (ack,) = struct.unpack_from("!I", data, 8 + (40 if data[0] >> 4 == 6 else data[0] % 16 * 4))
        tunnel.sendto(struct.pack("!HHI", 0x2000, ethertype, 1) + data, peers[ack >> 28])

    queue = NetfilterQueue()
    queue.bind(1, forward, max_len=8192, sock_len=16 << 20)
    print("ready", flush=True)
    queue.run()


if __name__ == "__main__":
    main(sys.argv[1])
