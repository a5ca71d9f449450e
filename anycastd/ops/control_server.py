"""The daemon's side of the control socket."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import trio

from anycastd.ops.control import PATIENCE, socket_address
from anycastd.ops.rundir import CONTROL_SOCKET

MAX_REQUEST = 4096  # bytes
MAX_CLIENTS = 16  # the others wait

Commands = Mapping[str, Callable[[], Mapping[str, Any]]]


@contextlib.contextmanager
def listening(run_dir: Path) -> Iterator[socket.socket]:
    """The caller holds the directory's lock, so a socket that is there is a dead daemon's."""
    path = run_dir / CONTROL_SOCKET
    path.unlink(missing_ok=True)
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            with socket_address(run_dir) as address:
                listener.bind(address)
            path.chmod(0o600)
            listener.listen()
            yield listener
    finally:
        path.unlink(missing_ok=True)


async def serve(bound: socket.socket, commands: Commands) -> None:
    async def take_turns(listener: trio.SocketListener) -> None:
        while True:
            async with accepting:  # trio lets only one task wait on a socket
                stream = await listener.accept()
            await answer(stream, commands)

    accepting = trio.Lock()
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(bound))
    async with trio.open_nursery() as nursery:
        for _ in range(MAX_CLIENTS):
            nursery.start_soon(take_turns, listener, name="control")


async def answer(stream: trio.abc.Stream, commands: Commands) -> None:
    async with stream:
        with trio.move_on_after(PATIENCE), contextlib.suppress(trio.BrokenResourceError):
            request = b""
            while b"\n" not in request and len(request) < MAX_REQUEST:
                if not (more := await stream.receive_some(MAX_REQUEST - len(request))):
                    break
                request += more
            await stream.send_all(json.dumps(_reply(request, commands)).encode() + b"\n")


def _reply(request: bytes, commands: Commands) -> Mapping[str, Any]:
    try:
        command = commands[json.loads(request)["command"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return {"error": "The daemon does not know this request: restart it if it is older."}
    return command()
