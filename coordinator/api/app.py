"""Assemble the FastAPI app: its routers, error handlers and the three routes without a token."""

import base64
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from coordinator.api import (
    events,
    history,
    listings,
    overview,
    ports,
    requests,
    sandboxes,
    timeline,
    usage,
)
from coordinator.api.bodies import Health, Jwks, Problem
from coordinator.api.middleware import AuthMiddleware, problem, response_for
from coordinator.api.service import ApiService
from coordinator.errors import CoordinatorError
from coordinator.protocol.codec import explain_all
from coordinator.protocol.enums import Role

READY_TIMEOUT_S = 2.0

_PROBLEMS = {
    400: "The body is not JSON",
    401: "No valid token",
    403: "Outside the caller's workspaces or role",
    404: "No such sandbox",
    409: "Refused; `error` names the reason",
    410: "The cursor is too old",
    413: "The body is too large",
    422: "The request does not fit the schema",
    429: "Over a rate or a limit; try again",
    503: "The log cannot be read to its end, or the command could not be sent",
    504: "The outcome is unknown",
}


def build(service: ApiService) -> ASGIApp:
    return AuthMiddleware(routes(service), service)


def routes(service: ApiService) -> FastAPI:
    app = FastAPI(
        title="sandbox-coordinator",
        version="1",
        docs_url=None,  # both load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    problems: dict[int | str, dict[str, Any]] = {
        status: {"model": Problem, "description": meaning} for status, meaning in _PROBLEMS.items()
    }
    # This only documents the scheme. `AuthMiddleware` checks the token.
    bearer = Depends(HTTPBearer(bearerFormat="JWT", auto_error=False))
    for module in (
        sandboxes,
        ports,
        events,
        overview,
        listings,
        history,
        requests,
        usage,
        timeline,
    ):
        app.include_router(module.router, responses=problems, dependencies=[bearer])

    @app.get("/healthz", tags=["open"])
    async def alive() -> Health:
        return Health(ok=True)

    @app.get("/readyz", tags=["open"], responses={503: {"model": Health}})
    async def ready(response: Response) -> Health:
        """Whether this server can read the log to its end."""
        try:
            await service.home.follower.current(READY_TIMEOUT_S)
        except CoordinatorError:
            response.status_code = 503
            return Health(ok=False)
        return Health(ok=True)

    @app.get("/.well-known/jwks.json", tags=["open"], responses={503: problems[503]})
    async def jwks() -> Jwks:
        """The current cell keys, which sign grants, leases and activations."""
        await service.home.follower.current(service.timeout)
        followers = [cell.follower for cell in service.cells.values() if cell.follower.has_state]
        keys = {name: key for each in followers for name, key in each.chain.state.keys.items()}
        common = {"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "use": "sig"}
        return Jwks(
            keys=[
                {**common, "kid": name, "x": base64.urlsafe_b64encode(key.raw).decode().rstrip("=")}
                for name, key in keys.items()
                if key.role is Role.CELL
            ]
        )

    @app.exception_handler(CoordinatorError)
    async def refused(_: Request, error: CoordinatorError) -> Response:
        return response_for(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return problem(422, "invalid_input", explain_all(error.errors()))

    @app.exception_handler(HTTPException)
    async def unroutable(_: Request, error: HTTPException) -> Response:
        response = problem(error.status_code, "bad_request", error.detail)
        response.headers.update(error.headers or {})
        return response

    return app
