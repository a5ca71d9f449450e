"""The unmodified servers on the nodes: stock nginx, and a greeter that speaks first."""

import contextlib
import random
import socket
import socketserver
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from netns_lab.host import Host, LabError, wait_until
from netns_lab.topology import VIP, Lab

HTTP_PORT = 80
GREETER_PORT = 25
GREETING = b"220 anycast-lab\r\n"

_NGINX_CONFIG = """
daemon off;
user root;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    keepalive_timeout 400s;
    send_timeout 400s;
    client_body_timeout 400s;
    client_body_temp_path body;
    fastcgi_temp_path fastcgi;
    proxy_temp_path proxy;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen {ipv4}:{port};
        listen [{ipv6}]:{port};
        root {root};
        sendfile on;
        add_header X-Node {node};
        location = / {{ return 200 "{node}\\n"; }}
        location /uploads/ {{ dav_methods PUT; client_max_body_size 0; }}
    }}
}}
"""


def web_root(lab: Lab) -> Path:
    """All nodes serve the same directory."""
    root = lab.directory / "www"
    (root / "uploads").mkdir(parents=True, exist_ok=True)
    return root


def publish(lab: Lab, size: int, name: str | None = None) -> tuple[str, bytes]:
    """Has nginx serve random bytes. Returns their path and the bytes."""
    name = name or f"{size}.bin"
    content = random.Random(size).randbytes(size)
    (web_root(lab) / name).write_bytes(content)
    return f"/{name}", content


def start_nginx(lab: Lab, *, wildcard: bool = False) -> None:
    listen = {4: "0.0.0.0", 6: "::"} if wildcard else VIP
    started = {}
    for node in lab.nodes:
        config = node.directory / "nginx.conf"
        config.write_text(
            _NGINX_CONFIG.format(
                ipv4=listen[4], ipv6=listen[6], port=HTTP_PORT, root=web_root(lab), node=node.name
            )
        )
        with (node.directory / "nginx.log").open("w") as log:
            arguments = ("-e", "stderr", "-p", node.directory, "-c", config)
            started[node] = node.spawn("nginx", *arguments, stdout=log, stderr=log)
    for node, process in started.items():
        _await_nginx(node, process)


def _await_nginx(node: Host, process: subprocess.Popen[bytes]) -> None:
    def is_listening() -> bool:
        if process.poll() is not None:
            log = (node.directory / "nginx.log").read_text().strip()
            raise LabError(f"nginx did not start on {node.name}: {log}")
        return (node.directory / "nginx.pid").exists()  # written once its sockets listen

    wait_until(is_listening, f"nginx on {node.name}")


class _Greeting(socketserver.StreamRequestHandler):
    """Greets, then echoes lines until the client closes."""

    timeout = 120

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            self.wfile.write(GREETING)
            while line := self.rfile.readline(4096):
                self.wfile.write(line)


class _Greeter(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6  # and IPv4, as mapped addresses
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024


@contextlib.contextmanager
def greeters(lab: Lab) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for node in lab.nodes:
            with node.entered():
                server = stack.enter_context(_Greeter(("::", GREETER_PORT), _Greeting))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(server.shutdown)
        yield
