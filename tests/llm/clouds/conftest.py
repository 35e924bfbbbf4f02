import json
import socket

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.llm.clouds.fake_cloud import FakeCloud


@pytest.fixture(autouse=True)
def _loopback_alone(monkeypatch):
    """A library that reaches for any other host is stopped before it connects, and fails the test."""
    resolve, refused = socket.getaddrinfo, []

    def loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            refused.append(host)
            raise OSError("These tests use loopback alone.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    assert not refused


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def service_account_key():
    key = rsa.generate_private_key(65537, 2048)
    pem = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key.private_bytes(*pem).decode()


@pytest.fixture
def cloud(api, authority, service_account_key, monkeypatch, tmp_path):
    """A fake cloud, and a made-up identity for each credential library, whose token service is that cloud."""
    cloud = FakeCloud(api, authority.issue_cert("127.0.0.1"))
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    (tmp_path / "assertion").write_text("made-up-assertion")
    account = {
        "type": "service_account",
        "project_id": "shop",
        "client_email": "agent@shop.invalid",
        "private_key": service_account_key,
        "token_uri": f"{cloud.url}/token",
    }
    (tmp_path / "google.json").write_text(json.dumps(account))
    variables = {
        "AWS_REGION": "eu-west-1",
        "AWS_BEDROCK_BASE_URL": cloud.url,
        "AWS_ENDPOINT_URL_STS": cloud.url,
        "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/agent",
        "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "assertion",
        "GOOGLE_CLOUD_PROJECT": "shop",
        "GOOGLE_VERTEX_BASE_URL": cloud.url,
        "GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "google.json",
        "AZURE_OPENAI_ENDPOINT": cloud.url,
        "AZURE_AUTHORITY_HOST": cloud.tls_url,
        "AZURE_TENANT_ID": "tenant",
        "AZURE_CLIENT_ID": "client",
        "AZURE_FEDERATED_TOKEN_FILE": tmp_path / "assertion",
        "REQUESTS_CA_BUNDLE": tmp_path / "authority.pem",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    for name in ("AZURE_OPENAI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "ANTHROPIC_VERTEX_BASE_URL"):
        monkeypatch.delenv(name)
    for module in ("_providers", "_clouds.azure"):  # this address stands in for one of Azure's own
        monkeypatch.setattr(f"turnbuckle.llm.{module}.is_azure", lambda at: at.startswith(cloud.url))
    yield cloud
    cloud.close()
