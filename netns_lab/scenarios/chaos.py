"""Every fault at once, drawn from a seed.

The seed fixes the order of the faults and the work of each connection. Which packet meets which
fault is up to the kernels' timing.
"""

import contextlib
import random
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from netns_lab import servers, traffic
from netns_lab.meddler import meddling
from netns_lab.scale import scaled
from netns_lab.scenarios.lasting import PAST_RANGE
from netns_lab.stage import Stage
from netns_lab.topology import FAMILIES, VIP
from netns_lab.traffic import Tally

_PATIENCE = 180  # seconds of silence
_CONTROL_CONNECTIONS = 200
_SIZES = {200: 60, 5000: 30, 60_000: 9, scaled(500_000, emulated=100_000): 1}  # and their weights
_LONG_EVERY = 2500  # connections; so long that it has to be announced
_LOSSES = (0, 0, 0.005, 0.02)
_DELAYED_PERCENT, _LONGEST_DELAY = 2, 0.2
_FLAP_PAUSE = scaled((0.02, 0.5), emulated=(0.5, 3))  # seconds
_LIFE, _OUTAGE = scaled((0.5, 5), emulated=(3, 15)), (0, 2)  # of a daemon

COMPLETED, CORRUPTED, RESET, STALLED = "completed", "corrupted", "reset", "timed out"


def chaos(stage: Stage) -> Iterator[Tally]:
    """Route flaps, loss, delay and kill -9 of daemons, over many transfers. Takes --seed."""
    lab, seed = stage.lab, stage.dice.seed
    count = stage.dice.connections if stage.datapath else _CONTROL_CONNECTIONS
    files = {size: servers.publish(lab, size) for size in (*_SIZES, PAST_RANGE)}
    delays, is_over = random.Random(f"{seed} delays"), threading.Event()

    def attempt(number: int) -> str:
        draw = random.Random(f"{seed} {number}")
        [size] = draw.choices(list(_SIZES), list(_SIZES.values()))
        kind, address = (
            draw.choice((_download, _download, _upload, _dialogue)),
            VIP[draw.choice(FAMILIES)],
        )
        if number % _LONG_EVERY == 0:
            kind, size = _download, PAST_RANGE
        try:
            return COMPLETED if kind(stage, address, number, *files[size]) else CORRUPTED
        except TimeoutError:
            return STALLED
        except (ConnectionError, EOFError):
            return RESET

    lab.spray()
    with (
        servers.greeters(lab),
        meddling(
            lab,
            lambda _: delays.uniform(0, _LONGEST_DELAY),
            f"numgen random mod 100 < {_DELAYED_PERCENT}",
        ),
        ThreadPoolExecutor(2) as troubles,
    ):
        plays = [
            troubles.submit(play, stage, random.Random(f"{seed} {play.__name__}"), is_over.wait)
            for play in (_flap, _kill)
        ]
        try:
            with traffic.client_threads(lab) as pool:
                outcomes = Counter(pool.map(attempt, range(count)))
        finally:
            is_over.set()
        flaps, kills = (play.result() for play in plays)
    note = ", ".join(
        f"{outcomes[each]:,} {each}" for each in (COMPLETED, CORRUPTED, RESET, STALLED)
    )
    del outcomes[COMPLETED]
    note += f", under {flaps:,} route changes and {kills:,} kills"
    yield Tally(f"seed {seed}", count, outcomes, allows_resets=True, note=note)


def _flap(stage: Stage, draw: random.Random, is_over: Callable[[float], bool]) -> int:
    lab, flaps = stage.lab, 0
    while not is_over(draw.uniform(*_FLAP_PAUSE)):
        way, nodes = draw.randrange(3), draw.sample(lab.nodes, draw.randint(2, len(lab.nodes)))
        if way == 0:
            lab.spray(nodes)
        else:
            (lab.pin if way == 1 else lab.pin_syns)(nodes[0])
        lab.lose(draw.choice(_LOSSES))
        flaps += 1
    return flaps


def _kill(stage: Stage, draw: random.Random, is_over: Callable[[float], bool]) -> int:
    nodes, kills = stage.lab.nodes, 0
    while stage.datapath and not is_over(draw.uniform(*_LIFE)):
        victims = draw.sample(nodes, draw.choice((1, 1, len(nodes))))
        for node in victims:
            stage.cluster.stop(node, signal.SIGKILL)
        is_over(draw.uniform(*_OUTAGE))
        stage.cluster.start(stage.datapath, victims)
        kills += len(victims)
    return kills


@contextlib.contextmanager
def _connection(stage: Stage, address: str, port: int) -> Iterator[tuple[socket.socket, "_Reader"]]:
    patience = _PATIENCE if stage.datapath else stage.patience
    with (
        socket.create_connection((address, port), patience) as client,
        client.makefile("rb") as file,
    ):
        yield client, _Reader(file)


class _Reader:
    """An end that comes early is a reset that the other side has met."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def has(self, expected: bytes) -> bool:
        arrived = self._file.read(len(expected))
        if arrived != expected and expected.startswith(arrived):
            raise EOFError
        return arrived == expected

    def has_answer(self, status: bytes) -> bool:
        is_right = self.has(b"HTTP/1.1 " + status)
        while self._file.readline().strip():
            pass
        return is_right


def _download(stage: Stage, address: str, number: int, path: str, content: bytes) -> bool:
    """In turns, the server closes first and the client does."""
    with _connection(stage, address, servers.HTTP_PORT) as (client, reader):
        client.sendall(f"GET {path} HTTP/1.{number % 2}\r\nHost: lab\r\n\r\n".encode())
        return reader.has_answer(b"200") and reader.has(content)


def _upload(stage: Stage, address: str, number: int, _path: str, content: bytes) -> bool:
    head = f"PUT /uploads/{number} HTTP/1.1\r\nHost: lab\r\nContent-Length: {len(content)}\r\n\r\n"
    with _connection(stage, address, servers.HTTP_PORT) as (client, reader):
        client.sendall(head.encode() + content)
        if not reader.has_answer(b"201"):
            return False
    stored = servers.web_root(stage.lab) / f"uploads/{number}"
    arrived = stored.read_bytes()
    stored.unlink()
    return arrived == content


def _dialogue(stage: Stage, address: str, _number: int, _path: str, content: bytes) -> bool:
    line = content[:1000].hex().encode() + b"\n"
    with _connection(stage, address, servers.GREETER_PORT) as (client, reader):
        if not reader.has(servers.GREETING):
            return False
        client.sendall(line)
        return reader.has(line)
