"""What an operator does to a cluster that is in use."""

import contextlib
import dataclasses
import http.client
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from netns_lab import bgp, launcher, paced, servers, traffic
from netns_lab.host import Host
from netns_lab.paced import Download, Upload
from netns_lab.scale import patience, scaled
from netns_lab.scenarios.lasting import PAST_RANGE
from netns_lab.stage import Stage
from netns_lab.topology import FAMILIES, VIP
from netns_lab.traffic import MIB, Tally

_LONG_CONNECTIONS = scaled(200, emulated=20)
_FAILOVER = patience(2)  # seconds
_CHECK = '[service.check]\ntype = "http"\npath = "/health"\n' + scaled("", emulated="timeout = 5\n")
_EXCHANGE = 20_000  # bytes, each way


class _Lasting:
    """A connection to nginx that is used now and then, and always has to reach the same node."""

    def __init__(self, stage: Stage, number: int) -> None:
        self.failure: str | None = None
        self._lab, self._number = stage.lab, number
        self._http = http.client.HTTPConnection(
            VIP[FAMILIES[number % 2]], servers.HTTP_PORT, timeout=stage.patience
        )
        with stage.lab.client.entered():
            self._http.connect()
        self._http.auto_open = 0
        self.node = self._request("GET", "/").decode().strip()

    def use(self) -> None:
        content, path = self._number.to_bytes(4) * (_EXCHANGE // 4), f"/uploads/{self._number}"
        try:
            if not self.failure:
                self._request("PUT", path, content)
                self.failure = None if self._request("GET", path) == content else "wrong bytes"
        except (OSError, http.client.HTTPException) as error:
            self.failure = str(error)

    def close(self) -> None:
        self._http.close()

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        self._http.request(method, path, body)
        answer = self._http.getresponse().read()
        # Or a delayed ACK might follow the route to wherever it goes next.
        self._http.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return answer


@contextlib.contextmanager
def _lasting(stage: Stage, count: int) -> Iterator[list[_Lasting]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(_Lasting(stage, n))) for n in range(count)]


def _use(connections: Sequence[_Lasting]) -> None:
    with ThreadPoolExecutor(scaled(20, emulated=4)) as pool:
        list(pool.map(_Lasting.use, connections))


def _tally(what: str, connections: Sequence[_Lasting], note: str = "") -> Tally:
    failures = Counter(each.failure for each in connections if each.failure)
    return Tally(what, len(connections), failures, note=note)


def route_by_bgp(stage: Stage) -> bgp.Bgp:
    """Returns when each node announces the VIPs: while it is healthy, or in a control by hand."""
    lab, cluster = stage.lab, stage.cluster
    network = bgp.Bgp(lab)
    cluster.more |= {
        "cluster": '\n[routing]\nmethod = "bird"\n',
        "service": _CHECK,
    } | {node.name: f'bird_socket = "{bgp.socket_of(node)}"\n' for node in lab.nodes}
    cluster.write_file()
    for node in lab.nodes:
        if stage.datapath:
            cluster.call(node, "reload")
        else:
            network.announce_by_hand(node, on=True)
    network.await_next_hops(lab.nodes)
    return network


def bgp_drain(stage: Stage) -> Iterator[Tally]:
    """With BIRD everywhere, each node in turn is drained and brought back. Then a check fails."""
    lab, cluster = stage.lab, stage.cluster
    network = route_by_bgp(stage)

    def steer(node: Host, command: str, *, on: bool) -> None:
        if stage.datapath:
            cluster.call(node, command)
        else:
            network.announce_by_hand(node, on=on)

    with _lasting(stage, _LONG_CONNECTIONS) as connections:
        for node in lab.nodes:
            steer(node, "drain", on=False)
            network.await_next_hops([other for other in lab.nodes if other is not node])
            _use(connections)
            steer(node, "undrain", on=True)
            network.await_next_hops(lab.nodes)
            _use(connections)
        yield _tally("drained in turn", connections)

    sick, *others = lab.nodes
    with _lasting(stage, _LONG_CONNECTIONS // 2) as connections:
        servers.sickness(sick).touch()
        began = time.monotonic()
        if not stage.datapath:
            network.announce_by_hand(sick, on=False)
        network.await_next_hops(others)
        took = time.monotonic() - began
        stage.require(took < _FAILOVER, f"the route moved only after {took:.1f} s")
        with _lasting(stage, _LONG_CONNECTIONS // 5) as new:
            stage.require(all(c.node != sick.name for c in new), "the sick node got a connection")
        _use(connections)
        note = f"new connections moved after {took:.2f} s" if stage.datapath else ""
        yield _tally("a check fails", connections, note)


def rollout(stage: Stage) -> Iterator[Tally]:
    """From stock Linux to observing, and then node by node to rescuing, under open connections."""
    lab, cluster = stage.lab, stage.cluster
    first, second = lab.nodes[:2]
    for node in lab.nodes:
        stage.tear_down(node)
    with contextlib.ExitStack() as stack:
        connections: list[_Lasting] = []

        def nothing_is_worse() -> None:
            """On the path that works without us: each node's connections, old and new."""
            for node in lab.nodes:
                lab.pin(node)
                connections.extend(stack.enter_context(_lasting(stage, 4)))
                _use([each for each in connections if each.node == node.name])
                stage.require(not _tally("", connections).failures, "a connection broke")

        nothing_is_worse()
        for node in lab.nodes if stage.datapath else ():
            cluster.start(str(stage.datapath), [node], "--observe")
            nothing_is_worse()
        if stage.datapath:
            cluster.await_sync()
            stage.require(not stage.counters()["homed"], "an observer homed a connection")
            stage.require(not lab.wire().resets, "there was a reset")
            lab.pin(first)
            with _lasting(stage, 4) as doomed:
                lab.pin(second)
                _use(doomed)
            stage.require(all(each.failure for each in doomed), "an observer rescued a connection")
            stage.await_status(
                [second],
                "the resets to be counted",
                lambda s: s["counters"]["resets_preventable"] >= 4,
            )
        for node in lab.nodes if stage.datapath else ():
            cluster.stop(node)
            cluster.start(str(stage.datapath), [node])
            nothing_is_worse()
        if stage.datapath:
            cluster.await_sync()
        lab.spray()
        _use(connections)
        tally = _tally("of every stage", connections)
        yield dataclasses.replace(tally, allows_resets=True)  # those that the observer counted


def reload(stage: Stage) -> Iterator[Tally]:
    """Reloads under sprayed transfers: a port and a node come and go, and the key changes."""
    lab, cluster = stage.lab, stage.cluster
    *staying, last = lab.nodes
    key, other_key = lab.directory / "cluster.key", lab.directory / "other.key"
    launcher.call(None, "keygen", other_key)
    size = scaled(PAST_RANGE, emulated=4 * MIB)
    lab.pin(staying[0])
    transfers = [kind(lab, family, size) for kind in (Download, Upload) for family in FAMILIES]
    paced.bring(transfers, MIB)
    lab.spray()

    def apply(nodes: Sequence[Host] = lab.nodes) -> None:
        cluster.write_file()
        for node in nodes:
            for transfer in transfers:
                transfer.allow(min(transfer.position + MIB, size - MIB))
            if stage.datapath:
                stage.require(cluster.ask(node, "reload")["changes"], "a reload changed nothing")
            short.append(traffic.short_connections(lab, FAMILIES[len(short) % 2], count=10))

    short: list[Tally] = []
    ports, cluster.ports = cluster.ports, [*cluster.ports, 8080]
    apply()
    cluster.more = {"cluster": f'second_key_file = "{other_key.name}"\n'}
    apply()
    secrets = key.read_bytes(), other_key.read_bytes()
    other_key.write_bytes(secrets[0])
    key.write_bytes(secrets[1])
    apply()
    cluster.more, cluster.ports = {}, ports
    apply()
    if len(staying) > 1:
        lab.spray(staying)
        stage.tear_down(last)
        cluster.members = staying
        apply(staying)
        cluster.members = lab.nodes
        apply(staying)
        stage.start([last])
        lab.spray()
    yield Tally.of_all("through it all", [paced.finish("", transfers), *short])
