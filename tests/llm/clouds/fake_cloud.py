"""The three clouds on loopback: their token services, and a front that checks credentials before a model."""

import base64
import hashlib
import hmac
import http.client
import json
import re
import ssl
import struct
import threading
import zlib
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")


class Received(NamedTuple):
    path: str
    headers: dict
    data: bytes
    caller: str
    """The bearer token or key; or the access key and scope of a signature that verified."""

    @property
    def body(self):
        return json.loads(self.data)


class FakeCloud:
    """Issues numbered tokens, and passes a model request on to `api` unless its token has been revoked."""

    def __init__(self, api, certificate):
        self.api = api
        self.received, self.logins, self.revoked = [], [], set()
        self.lifetime = 3600
        self.before_login = lambda: None
        """May block, or return the status with which to refuse the login."""
        self.stream = None
        """Bytes to send in place of InvokeModel's stream."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        certificate.configure_cert(tls)
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        plain, secure = self._servers
        secure.socket = tls.wrap_socket(secure.socket, server_side=True)
        self.url = f"http://127.0.0.1:{plain.server_port}"
        self.tls_url = f"https://127.0.0.1:{secure.server_port}"
        for server in self._servers:
            server.cloud = self
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def revoke_all(self):
        self.revoked |= {f"canary-token-{number + 1}" for number in range(len(self.logins))}

    @property
    def tokens_used(self):
        return [token_of(request.headers) for request in self.received]


def token_of(headers):
    return headers.get("x-amz-security-token") or headers.get("authorization", "").removeprefix("Bearer ")


def frame(headers, payload):
    """One message of AWS's event stream."""
    head = b"".join(
        struct.pack(f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode())
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", 16 + len(head) + len(payload), len(head))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + head + payload
    return message + struct.pack(">I", zlib.crc32(message))


def chunk(event):
    payload = json.dumps({"bytes": base64.b64encode(event).decode(), "p": "abcd"}).encode()
    return frame({":message-type": "event", ":event-type": "chunk"}, payload)


def _signer(path, headers, data):
    """Who signed, by AWS's published algorithm and with none of botocore. None if the signature is wrong."""
    key_id, scope, names, signature = _SIGNATURE.fullmatch(headers["authorization"]).groups()
    lines = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names.split(";"))
    route, _, query = path.partition("?")
    canonical = "\n".join(["POST", quote(route), query, lines, names, hashlib.sha256(data).hexdigest()])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = f"AWS4canary-secret-of-{key_id}".encode()
    for piece in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, piece.encode(), "sha256")
    required = {"host", *(name for name in headers if name.startswith("x-amz-"))}
    is_valid = key.hex() == signature and required <= set(names.split(";"))
    return f"{key_id} {scope.partition('/')[2]}" if is_valid else None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        if "urlencoded" in self.headers["content-type"]:
            self._log_in(self.server.cloud, dict(parse_qsl(data.decode())))
        else:
            self._ask_the_model(self.server.cloud, data)

    def _log_in(self, cloud, form):
        if status := cloud.before_login():
            return self._send(status, b'{"error": "invalid_grant", "error_description": "Log in again."}')
        cloud.logins.append(form)
        token = f"canary-token-{len(cloud.logins)}"
        if "RoleArn" not in form:
            reply = {"access_token": token, "expires_in": cloud.lifetime, "token_type": "Bearer"}
            return self._send(200, json.dumps(reply).encode())
        expiry = datetime.now(UTC) + timedelta(seconds=cloud.lifetime)
        xml = (
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
            "<AccessKeyId>ASIAFAKE</AccessKeyId><SecretAccessKey>canary-secret-of-ASIAFAKE</SecretAccessKey>"
            f"<SessionToken>{token}</SessionToken><Expiration>{expiry.isoformat()}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        )
        return self._send(200, xml.encode(), "text/xml")

    def _ask_the_model(self, cloud, data):
        headers = {name.lower(): value for name, value in self.headers.items()}
        caller = headers.get("authorization") or headers.get("x-api-key") or headers.get("api-key", "")
        if caller.startswith("AWS4"):
            caller = _signer(self.path, headers, data)
        cloud.received.append(Received(self.path, headers, data, caller))
        if caller is None or token_of(headers) in cloud.revoked:
            refusal = {"message": f"The token {token_of(headers)} has expired, or the signature is wrong."}
            return self._send(403 if "x-amz-date" in headers else 401, json.dumps(refusal).encode())
        path, is_framed = self.path, self.path.endswith("/invoke-with-response-stream")
        if re.search(r"/invoke|awPredict", path):
            body = {"model": "claude", "stream": is_framed} | json.loads(data)
            path, data = "/v1/messages", json.dumps(body)
        connection = http.client.HTTPConnection(cloud.api.url.removeprefix("http://"))
        connection.request("POST", path, data, {"content-type": "application/json"})
        response = connection.getresponse()
        answer, kind = response.read(), response.headers["content-type"]
        connection.close()
        if is_framed and response.status == 200:
            answer = cloud.stream or b"".join(map(chunk, re.findall(rb"^data: (.*)", answer, re.MULTILINE)))
            kind = "application/vnd.amazon.eventstream"
        return self._send(response.status, answer, kind)

    def _send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
