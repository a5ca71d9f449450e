"""Reading a query, and writing its response (RFC 1035, 6891 and 7871). No I/O.

dnspython takes over 100 µs to do both. So the usual query, of one question and perhaps an OPT
record, is read here. dnspython reads any other, and writes it out again in the usual form.
"""

import struct

import dns.exception
import dns.message

NOERROR, FORMERR, NXDOMAIN, NOTIMP, REFUSED, BADVERS = 0, 1, 3, 4, 5, 16
A, NS, CNAME, SOA, AAAA, IXFR, AXFR, ANY = 1, 2, 5, 6, 28, 251, 252, 255
IN = 1
AUTHORITATIVE, TRUNCATED = 0x0400, 0x0200
HEADER_LENGTH = 12
MAX_UDP = 1232  # bytes, which no path has to fragment
QUESTIONS_NAME = b"\xc0\x0c"

_PLAIN_UDP = 512
_RESPONSE, _OPCODE, _ECHOED = 0x8000, 0x7800, 0x7910  # the last: opcode, RD and CD
_MAX_NAME, _MAX_LABEL = 255, 63
_MOST_RECORDS = 4  # in an unusual query, whose cost must be bounded too
_CLIENT_SUBNET = 8
_ADDRESS_BITS = {0: 0, 1: 32, 2: 128}  # by the option's family
_HEADER = struct.Struct("!2sHHHHH")
_TWO_WORDS = struct.Struct("!HH")
_OPT = struct.Struct("!3sHBBHH")  # root and type, size, high bits of RCODE, version, flags, length
_OPT_START = b"\0\0\x29"
_DNSSEC_OK = 0x8000
_RECORD = struct.Struct("!HHIH")


class Query:
    """Where `error` is set, the rest is as much as could be read."""

    __slots__ = (
        "edns_flags",
        "error",
        "flags",
        "id",
        "kind",
        "name",
        "qclass",
        "question",
        "size",
        "subnet",
    )

    def __init__(self, id_: bytes, flags: int) -> None:
        self.id, self.flags = id_, flags
        self.error = NOERROR
        self.question = b""
        self.name = b""  # in lower case
        self.kind = self.qclass = 0
        self.size = _PLAIN_UDP  # that a response by UDP may have
        self.edns_flags: int | None = None
        self.subnet = b""  # the option's data


def read(data: bytes) -> Query | None:
    """None for what must not be answered."""
    if len(data) < HEADER_LENGTH:
        return None
    id_, flags, questions, answers, authorities, more = _HEADER.unpack_from(data)
    if flags & _RESPONSE:
        return None
    query = Query(id_, flags)
    is_usual = questions == 1 and not answers and not authorities and more < 2
    if not (is_usual and _read_usual(query, data, more)):
        is_small = questions == 1 and answers + authorities + more <= _MOST_RECORDS
        if not (is_small and _read_unusual(query, data)):
            query.error = FORMERR
    if flags & _OPCODE:
        query.error = NOTIMP
    return query


def _read_usual(query: Query, data: bytes, has_opt: int) -> bool:
    at, end = HEADER_LENGTH, len(data)
    while at < end and 0 < (length := data[at]) <= _MAX_LABEL:
        at += length + 1
    if at + 5 > end or data[at] or at - HEADER_LENGTH >= _MAX_NAME:
        return False
    query.name = data[HEADER_LENGTH : at + 1].lower()  # no label's length is a capital's code
    query.kind, query.qclass = _TWO_WORDS.unpack_from(data, at + 1)
    at += 5
    query.question = data[HEADER_LENGTH:at]
    if not has_opt or at + _OPT.size > end:
        return not has_opt and at == end
    start, size, _, version, flags, length = _OPT.unpack_from(data, at)
    if start != _OPT_START:
        return False
    query.edns_flags = flags & _DNSSEC_OK
    query.size = MAX_UDP if size > MAX_UDP else size if size > _PLAIN_UDP else _PLAIN_UDP
    at += _OPT.size
    if version:
        query.error = BADVERS
    elif at + length != end or (length and not _read_options(query, data, at)):
        query.error, query.subnet = FORMERR, b""
    return True


def _read_options(query: Query, data: bytes, at: int) -> bool:
    while at + 4 <= len(data):
        code, length = _TWO_WORDS.unpack_from(data, at)
        at += 4 + length
        if code == _CLIENT_SUBNET:
            if query.subnet or not _is_subnet(subnet := data[at - length : at]):
                return False
            query.subnet = subnet
    return at == len(data)


def _is_subnet(option: bytes) -> bool:
    """Its address has as many bytes as its length needs, and no bit beyond that."""
    if len(option) < 4 or option[0] or option[3]:
        return False
    length = option[2]
    return (
        length <= _ADDRESS_BITS.get(option[1], -1)
        and len(option) == 4 + (length + 7) // 8
        and not option[-1] & (1 << -length % 8) - 1
    )


def _read_unusual(query: Query, data: bytes) -> bool:
    try:
        message = dns.message.from_wire(data)
        message.answer, message.authority, message.additional = [], [], []
        usual = message.to_wire()
    except (dns.exception.DNSException, ValueError, LookupError, struct.error):
        return False
    return _read_usual(query, usual, message.opt is not None)


def record_head(owner: bytes, kind: int, ttl: int, length: int) -> bytes:
    return owner + _RECORD.pack(kind, IN, ttl, length)


def record(owner: bytes, kind: int, ttl: int, data: bytes) -> bytes:
    return record_head(owner, kind, ttl, len(data)) + data


def write(
    query: Query,
    rcode: int,
    flags: int = 0,
    records: bytes = b"",
    answers: int = 0,
    authorities: int = 0,
    scope: int = 0,
) -> bytes:
    """`records` are so many answers, and then so many authorities."""
    opt = b""
    if query.edns_flags is not None:
        subnet = query.subnet
        length = len(subnet) + 4 if subnet else 0
        opt = _OPT.pack(_OPT_START, MAX_UDP, rcode >> 4, 0, query.edns_flags, length)
        if subnet:
            opt += b"\0\x08\0%c%b%c%b" % (len(subnet), subnet[:3], scope, subnet[4:])
    flags |= _RESPONSE | query.flags & _ECHOED | rcode & 0xF
    head = _HEADER.pack(query.id, flags, bool(query.question), answers, authorities, bool(opt))
    return head + query.question + records + opt
