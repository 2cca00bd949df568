"""An S3 server on loopback, behind a proxy that delays, refuses, drops and cuts requests.

The server is moto's or, where $PIMM_TEST_WEED names SeaweedFS's program `weed`, that.
"""

import http.client
import json
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import torch

from pimm import HookBase
from pimm.utils.fs import remote
from tests.support import Net
from tests.tasks.language.language import write_tar

_KEYS = dict(AWS_ACCESS_KEY_ID="dummy-key-id", AWS_SECRET_ACCESS_KEY="dummy-secret-key")
_ERROR = b"<Error><Code>ServiceUnavailable</Code><Message>Please try again.</Message></Error>"


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


class Proxy(ThreadingHTTPServer):
    """`fault(request)` may wait, and may return "503", "drop", "cut" (half the answer) or "lose" (all of it)."""

    daemon_threads, request_queue_size = True, 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = target
        self.reset()

    def reset(self):
        self.delay, self.fault, self.requests, self.bytes_sent = 0, lambda request: None, [], 0

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def relay(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        request, body = Request(self.command, unquote(self.path), self.headers.get("Range")), self.rfile.read(size)
        proxy.requests.append(request)
        time.sleep(proxy.delay)
        fault = "drop" if len(body) < size else proxy.fault(request)
        self.close_connection = self.close_connection or fault in ("drop", "cut", "lose")
        if fault == "503":
            return self.answer(503, [("Content-Length", len(_ERROR))], _ERROR * (self.command != "HEAD"))
        if fault != "drop":
            status, headers, content = self.forward(body)
            if fault != "lose":
                self.answer(status, headers, content[: len(content) // 2] if fault == "cut" else content)

    def forward(self, body):
        server = http.client.HTTPConnection("127.0.0.1", self.server.target)
        try:
            server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = server.getresponse()
            content = reply.read()
        finally:
            server.close()
        dropped = ("connection", "transfer-encoding", "content-length")
        size = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
        headers = [header for header in reply.getheaders() if header[0].lower() not in dropped]
        return reply.status, [*headers, ("Content-Length", size)], content

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.server.bytes_sent += len(content)
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _server_command(folder):
    port, *others = _free_ports(8)
    if not (weed := os.environ.get("PIMM_TEST_WEED")):
        return port, [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    names = [
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    ]
    flags = [f"-{name}={other}" for name, other in zip(names, others, strict=True)]
    flags += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
        "-volume.max=1000",
        "-master.volumeSizeLimitMB=256",
    ]
    return port, [weed, "server", f"-dir={folder}", "-master.telemetry=false", "-s3", f"-s3.port={port}", *flags]


def _make_bucket(port, name):
    from botocore import config, exceptions, session

    keys = {setting.lower(): value for setting, value in _KEYS.items()}
    once = config.Config(retries={"total_max_attempts": 1})
    client = session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", config=once, **keys
    )
    with suppress(exceptions.BotoCoreError, exceptions.ClientError):
        return bool(client.create_bucket(Bucket=name))
    return False


def client_settings(port):
    """The environment of a client that knows no other server and no real key."""
    return dict(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}",
        **_KEYS,
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    )


@contextmanager
def running_s3():
    """The proxy in front of a new server."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        port, command = _server_command(folder)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | _KEYS
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment, **quiet)).kill)
        deadline = time.monotonic() + 90
        while not _make_bucket(port, "first"):
            assert time.monotonic() < deadline, f"{command} did not start"
            time.sleep(0.3)
        proxy = stack.enter_context(Proxy(port))
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        stack.callback(proxy.shutdown)
        yield proxy


def new_bucket(proxy):
    name = f"test-{secrets.token_hex(4)}"
    assert _make_bucket(proxy.target, name)
    return f"s3://{name}"


def upload(folder, url):
    """Copy a local folder's files to `url`, and return that."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    list(remote.concurrently(lambda path: remote.upload(path, f"{url}/{path.relative_to(folder)}"), files))
    return url


def download(url, folder):
    for entry in remote.entries(url, recursive=True):
        remote.download(entry.url, Path(folder, entry.url.removeprefix(f"{url}/")))
    return Path(folder)


def write_point_shards(folder, shards=2, samples=12, padding=0):
    """Each sample is four numbers, and `padding` bytes that make it large."""
    folder.mkdir(parents=True)
    for shard in range(shards):
        draws, members = random.Random(shard), []
        for key in range(samples):
            members.append((f"{shard}-{key}.json", json.dumps([draws.gauss(0, 1) for _ in range(4)]).encode()))
            members.append((f"{shard}-{key}.bin", draws.randbytes(padding)))
        write_tar(folder / f"{shard}.tar", members)
    return folder


def as_points(sample):
    """A sample of those shards, augmented, as `tests.support.Net` takes it."""
    x = torch.tensor(sample["json"])
    return {"x": x + 0.1 * torch.randn(4), "y": x[:3].sin(), "mask": torch.ones(3, dtype=torch.bool)}


class Linger(HookBase):
    """Makes steps as slow as uploads, so that a job is in mid-run when its first checkpoint goes up."""

    def after_step(self):
        if self.trainer.global_step % 4 == 0:
            self.trainer.wait_for_checkpoints()


class Large(Net):
    """Its checkpoint is uploaded in parts."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ballast", torch.rand(28_000_000))
