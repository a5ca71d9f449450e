"""Servers whose handshakes cannot be homed must work as they did before we were loaded."""

import socket

import pytest
import sockets
from scapy.layers.inet import TCP
from scapy.layers.inet6 import IPv6
from sockets import accept, assert_is_reset, assert_serves, assert_works, connect, listen
from wire import Capture, Puppet, ip, is_synack, send

from netns_lab import Lab, Layout
from netns_lab.host import wait_until
from netns_lab.product import Cluster
from netns_lab.topology import VIP

IPPROTO_MPTCP, TCP_SAVE_SYN, TCP_SAVED_SYN, SO_SNDBUFFORCE = 262, 27, 28, 32
TRANSPARENT = {4: (socket.SOL_IP, socket.IP_TRANSPARENT, 1), 6: (socket.IPPROTO_IPV6, 75, 1)}
NFT_FAMILY = {4: "ip", 6: "ip6"}


def assert_left_alone(lab, cluster, reason, count=5):
    counters = cluster.counters(lab.nodes[0])
    assert counters[f"unhomed_{reason}"] >= count, counters  # a retransmission counts again
    assert not counters["homed"] + counters["homed_cookie"] + counters["queued"]
    assert not lab.wire().tunnelled


@pytest.mark.parametrize("syncookies", [1, 2])
def test_an_mptcp_listener(lab, paris, running, family, syncookies):
    paris.sysctl({"net.ipv4.tcp_syncookies": syncookies})
    assert_serves(lab, listen(paris, family, protocol=IPPROTO_MPTCP), family, count=10)
    assert_left_alone(lab, running, "mptcp", 10)


def test_fast_open(lab, paris, running, family):
    for host in (lab.client, paris):
        host.sysctl({"net.ipv4.tcp_fastopen": 3})
    listener = listen(paris, family, options=[(socket.IPPROTO_TCP, socket.TCP_FASTOPEN, 16)])
    for _ in range(10):
        with sockets.tcp(lab.client, family) as client:
            client.setblocking(True)
            client.sendto(b"early", socket.MSG_FASTOPEN, (VIP[family], 80))
            with accept(listener) as server:
                assert server.recv(5) == b"early"
                assert_works(client, server)
    counters = running.counters(paris)
    assert (counters["homed"], counters["unhomed_fast_open"]) == (1, 9)  # the first gets the cookie


def test_syncookies_switched_off(lab, paris, cluster, family):
    paris.sysctl({"net.ipv4.tcp_syncookies": 0})
    cluster.start("bpf")
    assert_serves(lab, listen(paris, family), family)
    assert_left_alone(lab, cluster, "syncookies_off")
    assert "tcp_syncookies" in cluster.log(paris)


def test_md5_signatures(lab, paris, running, family):
    client_key = sockets.md5_key(family, lab.address(lab.client, family))
    listener = listen(paris, family, options=[client_key])
    assert_serves(lab, listener, family, options=[sockets.md5_key(family, VIP[family])])
    assert_left_alone(lab, running, "signed")


def test_a_listener_that_saves_syns(lab, paris, running, family):
    listener = listen(paris, family, options=[(socket.IPPROTO_TCP, TCP_SAVE_SYN, 1)])
    with connect(lab, family), accept(listener) as server:
        assert server.getsockopt(socket.IPPROTO_TCP, TCP_SAVED_SYN, 512)[0] >> 4 == family
    assert_left_alone(lab, running, "options", 1)


def test_a_client_with_a_tiny_mss(lab, paris, running, family):
    tiny = [(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 400)]
    assert_serves(lab, listen(paris, family), family, options=tiny)
    assert_left_alone(lab, running, "options")


@pytest.fixture
def container(lab, paris, tokyo):
    """tokyo, hung behind paris as a container would be, at 172.17.0.2 and 2001:db8:d::2."""
    paris.sysctl({"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1})
    tokyo.ip("link delete eth0")
    paris.ip(
        f"link add docker0 type veth peer eth0 netns {tokyo.namespace}",
        "address add 172.17.0.1/24 dev docker0",
        "address add 2001:db8:d::1/64 dev docker0",
        "link set docker0 up",
    )
    tokyo.ip(
        "address add 172.17.0.2/24 dev eth0",
        "address add 2001:db8:d::2/64 dev eth0",
        "link set eth0 up",
        "route add default via 172.17.0.1",
        "route add default via 2001:db8:d::1",
    )
    return tokyo


def nat(node, rule):
    node.nft(f"table inet t {{ chain c {{ type nat hook prerouting priority dstnat; {rule}; }}; }}")


@pytest.mark.parametrize("docker_proxy", [False, True])
def test_dnat_into_a_container(lab, paris, cluster, container, family, datapath, docker_proxy):
    inside = "172.17.0.2" if family == 4 else "2001:db8:d::2"
    nat(paris, f"tcp dport 80 dnat {NFT_FAMILY[family]} to {inside}")
    idle = [listen(paris, family)] if docker_proxy else []
    listener = listen(container, family, address=inside)
    with connect(lab, family) as old_client, accept(listener) as old_server:
        cluster.start(datapath, [paris])
        assert_works(old_server, old_client)  # the client speaks first
    assert_serves(lab, listener, family)
    assert_left_alone(lab, cluster, "translated")
    for each in idle:
        each.close()


@pytest.mark.parametrize("syncookies", [1, 2])
def test_a_redirect_to_another_port(lab, paris, running, family, syncookies):
    paris.sysctl({"net.ipv4.tcp_syncookies": syncookies})
    nat(paris, "tcp dport 80 redirect to 8080")
    with listen(paris, family):
        listener = listen(paris, family, address="0.0.0.0" if family == 4 else "::", port=8080)
        assert_serves(lab, listener, family)
    assert_left_alone(lab, running, "translated")


def test_a_translated_connection_survives_a_flush_of_conntrack(lab, paris, running, family):
    nat(paris, "tcp dport 80 redirect to 8080")
    listener = listen(paris, family, address="0.0.0.0" if family == 4 else "::", port=8080)
    with connect(lab, family) as client, accept(listener) as server:
        paris.run("conntrack", "--flush")
        assert_works(server, client)  # the client speaks first
    assert running.counters(paris)["released"]


@pytest.mark.parametrize("syncookies", [1, 2])
@pytest.mark.parametrize("how", ["in a zone", "stateless port", "stateless address"])
def test_nat_that_conntrack_does_not_show_us(lab, paris, running, family, how, syncookies):
    paris.sysctl({"net.ipv4.tcp_syncookies": syncookies})
    ip, own = NFT_FAMILY[family], lab.address(paris, family)
    inward, outward, port = {
        "in a zone": ("ct zone set 1", "ct zone set 1", 8080),
        "stateless port": (
            "tcp dport 80 tcp dport set 8080",
            "tcp sport 8080 tcp sport set 80",
            8080,
        ),
        "stateless address": (
            f"tcp dport 80 {ip} daddr set {own}",
            f"tcp sport 80 {ip} saddr set {VIP[family]}",
            80,
        ),
    }[how]
    paris.nft(f"""
        table inet rewrite {{
            chain inward {{ type filter hook prerouting priority raw; {inward}; }}
            chain outward {{ type filter hook output priority raw; {outward}; }}
        }}""")
    if how == "in a zone":
        nat(paris, "tcp dport 80 redirect to 8080")
    assert_serves(
        lab, listen(paris, family, address="0.0.0.0" if family == 4 else "::", port=port), family
    )
    assert_left_alone(lab, running, "translated")
    assert running.status(paris)["relayed"] == [{"address": VIP[family], "port": 80}]


def test_a_socket_that_takes_its_mark_from_the_syn(lab, paris, running, family):
    paris.sysctl({"net.ipv4.tcp_fwmark_accept": 1})
    paris.nft(
        "table inet t { chain c { type filter hook prerouting priority 0; "
        "tcp flags syn meta mark set 5; }; }"
    )
    with listen(paris, family) as listener, connect(lab, family):
        assert accept(listener).getsockopt(socket.SOL_SOCKET, socket.SO_MARK) == 5
    assert_left_alone(lab, running, "options", 1)


def test_answers_that_only_pass_through_do_not_end_the_rescue(lab, paris, tokyo, running):
    tokyo.sysctl({"net.ipv6.conf.all.forwarding": 1})
    lab.router.ip(f"route add 2001:db8:99::1 via {lab.address(tokyo, 6)}")
    capture = Capture(tokyo)
    for flags in ("A", "SA"):
        send(
            lab.client, IPv6(src=VIP[6], dst="2001:db8:99::1", hlim=4) / TCP(sport=80, flags=flags)
        )
    capture.wait_for(lambda packet: is_synack(packet) and packet[IPv6].hlim == 2)
    assert running.status(tokyo)["relayed"] == []
    lab.pin_syns(paris)
    assert_serves(lab, listen(paris, 6), 6)


def test_a_cookie_from_before_the_daemon(lab, paris, cluster, family):
    paris.sysctl({"net.ipv4.tcp_syncookies": 2})
    listener = listen(paris, family)
    puppet = Puppet(lab, family)
    puppet.syn()
    cluster.start("bpf")
    puppet.send(puppet.ack(0, b"hello"))
    assert accept(listener).recv(5) == b"hello"


def test_a_vip_that_is_routed_on_to_another_machine(lab, paris, cluster, container, family):
    gateway = "172.17.0.2" if family == 4 else "2001:db8:d::2"
    paris.ip(f"address delete {VIP[family]} dev lo", f"route add {VIP[family]} via {gateway}")
    listener = listen(container, family)
    with connect(lab, family) as old_client, accept(listener) as old_server:
        cluster.start("bpf", [paris])
        assert_works(old_server, old_client)  # the client speaks first
    assert_serves(lab, listener, family)
    assert_left_alone(lab, cluster, "translated")


@pytest.mark.parametrize("syncookies", [1, 2])
def test_a_transparent_proxy(lab, paris, running, family, syncookies):
    paris.sysctl({"net.ipv4.tcp_syncookies": syncookies})
    paris.nft(
        "table inet t { chain c { type filter hook prerouting priority mangle; "
        "tcp dport 80 tproxy to :8080; }; }"
    )
    wildcard = "0.0.0.0" if family == 4 else "::"
    listener = listen(paris, family, address=wildcard, port=8080, options=[TRANSPARENT[family]])
    assert_serves(lab, listener, family)
    assert_left_alone(lab, running, "translated")


def test_a_syn_proxy(family):
    """With offloads, or else the proxy of Linux 6.18 would check an IPv6 SYN's sum as IPv4's."""
    with Lab(Layout(nodes=2, offloads=True)) as lab:
        paris, cluster = lab.nodes[0], Cluster(lab)
        cluster.start("bpf")
        paris.sysctl({"net.netfilter.nf_conntrack_tcp_loose": 0})
        paris.nft("""
            table inet t {
                chain raw { type filter hook prerouting priority raw;
                    iif eth0 tcp dport 80 tcp flags syn notrack; }
                chain input { type filter hook input priority filter;
                    tcp dport 80 ct state invalid,untracked \
                        synproxy mss 1400 wscale 7 timestamp sack-perm
                    ct state invalid drop; }
            }""")
        assert_serves(lab, listen(paris, family), family)
        assert_left_alone(lab, cluster, "translated")


def test_a_syn_that_came_by_an_interface_without_hooks(lab, paris, running, family):
    """The interface appears while the daemon is away; answers still leave by the old one."""
    running.stop(paris)
    lab.router.ip(f"link add late type veth peer eth1 netns {paris.namespace}", "link set late up")
    paris.ip(
        "address add 10.1.1.2/24 dev eth1", "address add fd01::2/64 dev eth1", "link set eth1 up"
    )
    lab.router.ip("address add 10.1.1.1/24 dev late", "address add fd01::1/64 dev late")
    gateway = "10.1.1.2" if family == 4 else "fd01::2"
    lab.router.ip(f"route replace {VIP[family]} via {gateway} table 1001")
    listener = listen(paris, family)
    assert_serves(lab, listener, family)

    running.start("bpf", [paris])
    assert_left_alone(lab, running, "syn_unseen")
    with connect(lab, family), accept(listener) as server:
        assert sockets.is_homed(server)


@pytest.mark.parametrize("owner_forgets", ["the socket", "everything"])
def test_a_dead_connection_behind_dnat_is_reset(lab, paris, tokyo, running, family, owner_forgets):
    for node in lab.nodes:
        nat(node, "tcp dport 80 redirect to 8080")
    listener = listen(paris, family, address="0.0.0.0" if family == 4 else "::", port=8080)
    client, server = connect(lab, family), accept(listener)
    lab.pin(tokyo)
    assert_works(client, server)
    sockets.forget(server)
    if owner_forgets == "everything":
        paris.run("conntrack", "--flush")
    assert_is_reset(client)


@pytest.fixture
def redirected(lab, running):
    """A listener behind DNAT on each node, which each has been seen to answer."""
    listeners = []
    for node in reversed(lab.nodes):
        nat(node, "tcp dport 80 redirect to 8080")
        listeners.insert(0, listen(node, 4, address="0.0.0.0", port=8080))
        lab.pin(node)
        assert_serves(lab, listeners[0], 4, count=1)
    return listeners


@pytest.mark.parametrize("flags", ["R", "A"])
def test_a_dead_connection_behind_dnat_does_not_doom_its_ports(
    lab, paris, tokyo, running, redirected, flags
):
    lab.pin(tokyo)
    header = TCP(sport=41000, dport=80, flags=flags, ack=5)
    send(lab.client, ip(lab.address(lab.client, 4), VIP[4]) / header)
    settled = "released" if flags == "A" else "dropped_unowned"
    wait_until(lambda: running.counters(tokyo)[settled], "the denial")
    lab.pin_syns(paris)
    assert_serves(lab, redirected[0], 4, count=1, source_port=41000)


def test_a_closing_connection_behind_dnat_with_much_in_flight(
    lab, paris, tokyo, running, redirected
):
    """Conntrack calls it TIME_WAIT as soon as it has seen both FINs and any ACK."""
    paris.ip("route change default via 10.0.1.1 initcwnd 2000")
    puppet = Puppet(lab, 4, timestamps=False)
    puppet.syn()
    puppet.send(puppet.ack(), puppet.ack(flags="FA"))
    server = accept(redirected[0])
    assert server.recv(1) == b""
    server.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 8 << 20)
    server.sendall(bytes(1_500_000))
    server.close()
    puppet.expect(lambda tcp: tcp.flags.F)
    for node, acknowledged in ((paris, 1400), (tokyo, 2800)):
        lab.pin(node)
        puppet.send(puppet.segment("A", puppet.isn + 2, puppet.synack.seq + 1 + acknowledged))
    wait_until(lambda: running.counters(tokyo)["owners_found"], "the owner to say yes")


@pytest.mark.parametrize("syncookies", [1, 2])
def test_a_nat_rule_for_something_else(lab, paris, running, family, syncookies):
    paris.sysctl({"net.ipv4.tcp_syncookies": syncookies})
    nat(paris, "tcp dport 2222 redirect to 22")
    listener = listen(paris, family)
    assert_serves(lab, listener, family)
    assert_left_alone(lab, running, "nat")
    lab.pin_syns(paris)
    assert_serves(lab, listener, family)

    tool = "iptables" if family == 4 else "ip6tables"
    for chain, port in (("PREROUTING", "--dport"), ("OUTPUT", "--sport")):
        paris.run(tool, *f"-t raw -A {chain} -p tcp {port} 80 -j CT --notrack".split())
    with connect(lab, family) as client, accept(listener) as server:
        assert sockets.is_homed(server)
        assert_works(client, server)


def test_a_leftover_behind_dnat_does_not_swallow_the_next_connection(lab, paris, tokyo, redirected):
    for isn, owner, listener in ((0, paris, redirected[0]), (1 << 30, tokyo, redirected[1])):
        lab.pin(owner)
        puppet = Puppet(lab, 4)
        puppet.isn = isn
        puppet.syn()
        puppet.send(puppet.ack())
        server = accept(listener)
        redirected.append(server)
    lab.pin(paris)
    puppet.send(puppet.ack(data=b"hello"))
    assert server.recv(5) == b"hello"
