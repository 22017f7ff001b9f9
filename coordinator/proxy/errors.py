"""The error response that an agent gets when its request is refused or fails."""

import json
from http import HTTPStatus
from typing import Any, Literal

Code = Literal[
    "malformed_request",
    "policy_denied",
    "ssrf_denied",
    "credential_endpoint_mismatch",
    "request_authority_mismatch",
    "middleware_denied",
    "middleware_failed",
    "limit_reached",
    "credential_unavailable",
    "upstream_failed",
    "response_withheld",
    "no_owner",
]
_STATUS: dict[Code, int] = {
    "malformed_request": 400,
    "limit_reached": 429,
    "credential_unavailable": 500,
    "upstream_failed": 502,
    "response_withheld": 502,
    "no_owner": 503,
}


class ProxyError(Exception):
    """A refused or failed request. `detail` is shown and logged, so it never holds a secret."""

    def __init__(
        self, code: Code, detail: str, rule: str | None = None, call: dict[str, Any] | None = None
    ) -> None:
        """`call` is the GraphQL, JSON-RPC or MCP call that no rule allows."""
        super().__init__(detail)
        self.code, self.detail, self.rule, self.call = code, detail, rule, call
        self.status = HTTPStatus(_STATUS.get(code, 403))

    def body(self) -> str:
        return json.dumps({"error": self.code, "detail": self.detail, "rule": self.rule}) + "\n"

    def response(self) -> bytes:
        """Return a complete HTTP/1.1 response, after which the connection must be closed."""
        body = self.body()
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
