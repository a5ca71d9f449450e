import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE
from scapy.utils import checksum

from anycastd.core import gre

LAYERS = {4: IP, 6: IPv6}
ADDRESS_LENGTH = {4: 4, 6: 16}


@pytest.mark.parametrize("outer", [4, 6])
@given(data=st.data())
def test_scapy_decodes_our_gre(outer, family, data):
    addresses = st.binary(min_size=ADDRESS_LENGTH[outer], max_size=ADDRESS_LENGTH[outer])
    source, destination = data.draw(addresses), data.draw(addresses)
    key = data.draw(st.integers(0, 2**32 - 1))
    inner = bytes(LAYERS[family]() / TCP() / data.draw(st.binary(max_size=50)))

    wrapped = gre.encapsulate(inner, source, destination, key)

    packet = LAYERS[outer](wrapped)
    header = packet[GRE]
    assert (header.key_present, header.key, header.version, header.chksum_present) == (1, key, 0, 0)
    assert isinstance(header.payload, LAYERS[family])
    assert bytes(header.payload) == inner
    assert source + destination in wrapped[:40]
    assert len(wrapped) == len(inner) + gre.overhead(outer)
    if outer == 4:
        assert (packet.len, checksum(wrapped[:20])) == (len(wrapped), 0)
    else:
        assert packet.plen == len(wrapped) - 40


def test_the_key_derivation_is_part_of_the_wire_format():
    # printf 'anycast-tcp gre key 1' | openssl dgst -sha256 -mac HMAC -macopt hexkey:000102...1f
    # gives c5beb721, and the lowest bit is the mark of an offer.
    assert gre.derive_key(bytes(range(32))) == 0xC5BEB720


@pytest.mark.parametrize(
    ("mtu", "outer", "inner", "mss"),
    [
        (1500, 4, 4, 1432),
        (1500, 4, 6, 1412),
        (1500, 6, 4, 1412),
        (1500, 6, 6, 1392),
        (9000, 4, 4, 3976),
    ],
)
def test_largest_mss(mtu, outer, inner, mss):
    assert gre.largest_mss(mtu, outer, inner) == mss


@pytest.mark.parametrize("outer", [4, 6])
def test_the_bytes_of_a_probe(outer):
    address = bytes(ADDRESS_LENGTH[outer])
    small, full = (gre.probe(address, address, 0x12345678, size) for size in (None, 1400))
    assert bytes(LAYERS[outer](small)[GRE]).hex() == "200088b5123456780100"
    assert bytes(LAYERS[outer](full)[GRE]).rstrip(b"\0").hex() == "200088b5123456780101"
    assert len(full) == 1400
