"""Google's Vertex AI: Gemini and Claude, with a token from Application Default Credentials."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from turnbuckle.exceptions import MissingExtraError, UserError
from turnbuckle.llm._addresses import Endpoint, endpoint_at
from turnbuckle.llm._clouds import with_fields
from turnbuckle.llm._clouds.login import credential
from turnbuckle.llm._providers import first_set
from turnbuckle.llm._service import Draft, Service, bearer
from turnbuckle.llm._transport import Request
from turnbuckle.native_tools import AbstractNativeTool, WebSearchTool

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ANTHROPIC_VERSION = "vertex-2023-10-16"  # Vertex's name for the version that AnthropicWire writes
_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}
_LOCATION_IN_HOST = re.compile(
    r"https://(?:([a-z0-9-]+)-aiplatform\.|aiplatform\.(us|eu)\.rep\.|aiplatform\.)"
)
_ADDRESS = re.compile(
    r"(?P<root>.*?)(?:/v1(?:beta1)?)?(?:/projects/(?P<project>[^/]+)/locations/(?P<location>[^/]+))?",
    re.DOTALL,
)
_TUNED_MODEL = re.compile(r"endpoints/\d+")
_NO_CREDENTIALS = (
    "Vertex AI found no Google credentials. Run `gcloud auth application-default login`, "
    "set GOOGLE_APPLICATION_CREDENTIALS, or pass an access token as api_key."
)


class Token(NamedTuple):
    text: str
    project: str | None = None
    quota_project: str | None = None

    @property
    def secrets(self) -> set[str]:
        return {self.text}


@dataclass(frozen=True)
class GoogleAuth:
    name = "google-auth"
    variables = ("GOOGLE_", "GCLOUD_", "CLOUDSDK_")

    def log_in(self) -> Callable[[], Token]:
        try:
            import google.auth
            from google.auth.exceptions import DefaultCredentialsError
            from google.auth.transport.requests import Request
        except ImportError:
            raise MissingExtraError("Vertex AI with Google's credentials", "vertex") from None
        credentials: Any
        try:
            credentials, project = google.auth.default(scopes=[_SCOPE])
        except DefaultCredentialsError as error:
            raise UserError(f"{_NO_CREDENTIALS} google-auth said: {error.args[0]}") from None

        def current() -> Token:
            if not credentials.valid:
                credentials.refresh(Request())
            return Token(credentials.token, project, credentials.quota_project_id)

        return current

    def is_passing(self, error: Exception) -> bool:
        from google.auth.exceptions import TransportError

        return isinstance(error, TransportError) or getattr(error, "retryable", False)


class VertexService(Service):
    def _configure(self) -> None:
        self.hosted = True
        self._is_claude = self.provider.format == "anthropic"
        if "/" in self.model and not _TUNED_MODEL.fullmatch(self.model):
            raise UserError(
                f"{self._name!r:.200} is not a model that 'vertex:' serves. Name Gemini or Claude, "
                "as in 'vertex:gemini-3.7-flash', or a tuned Gemini as 'vertex:endpoints/ID'."
            )
        parts = _ADDRESS.fullmatch(self.address)
        assert parts  # every part of the pattern is optional
        # Claude's own variables come first for Claude, which is often served in another region than Gemini.
        order = 1 if self._is_claude else -1
        self._project = parts["project"] or first_set(
            ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT")[::order]
        )
        host = _LOCATION_IN_HOST.match(self.address)
        self._location = (
            parts["location"]
            or (host and (host[1] or host[2] or "global"))
            or first_set(("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION")[::order])
            or "global"
        )
        if not re.fullmatch(r"[a-z0-9-]+", self._location):
            raise UserError(
                f"{self._location!r:.80} is not a location of Vertex AI. "
                "Set GOOGLE_CLOUD_LOCATION to one such as 'global', 'eu' or 'us-east5'."
            )
        default_host = _HOSTS.get(self._location) or f"{self._location}-aiplatform.googleapis.com"
        self._root = parts["root"] or f"https://{default_host}"
        self.address = self.address or self._root

    @property
    def advice(self) -> str:
        if self._api_key is not None:
            return "On Vertex AI, api_key takes an OAuth access token. Check that it has not expired."
        return "Check your Google login, and that it has the Vertex AI User role in this project."

    def runs(self, tool: AbstractNativeTool) -> bool:
        return not self._is_claude or isinstance(tool, WebSearchTool)

    async def _prepare(self, draft: Draft, secrets: set[str]) -> Request:
        if self._api_key is None and "authorization" not in draft.headers:
            token = await credential(GoogleAuth(), secrets)
        else:
            token = Token(await self._key(secrets))
        headers = draft.wire.headers("", draft.parameters) | bearer(token.text)
        if self._is_claude:
            del headers["anthropic-version"]
            version = {"anthropic_version": _ANTHROPIC_VERSION}
            draft = replace(draft, body=with_fields(draft.body, removed=("model",), defaults=version))
        elif token.quota_project:
            headers["x-goog-user-project"] = token.quota_project
        return self._request(draft, self._method(self._project or token.project, draft.stream), headers)

    def _method(self, project: str | None, stream: bool) -> Endpoint:
        if not project:
            raise UserError(f"{self._name} needs a project: set GOOGLE_CLOUD_PROJECT.")
        if self._is_claude:
            version, publisher, method = "v1", "anthropic", "streamRawPredict" if stream else "rawPredict"
        else:
            version, publisher = "v1beta1", "google"
            method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        place = f"projects/{quote(project, safe=':')}/locations/{self._location}"
        if _TUNED_MODEL.fullmatch(self.model):
            model = self.model
        else:
            model = f"publishers/{publisher}/models/{quote(self.model, safe='@')}"
        return endpoint_at(self._root, self.provider, f"/{version}/{place}/{model}:{method}")
