"""A local server of the SPIFFE Workload API."""

import time
from contextlib import asynccontextmanager

import grpc
import jwt
from spiffe._proto import workload_pb2, workload_pb2_grpc

from coordinator.dev.demo.confined.sandbox import WORKSPACE
from coordinator.dev.demo.proxy.deployment import SANDBOX
from coordinator.proxy import certificates

LIFE_S = 8


class WorkloadApi(workload_pb2_grpc.SpiffeWorkloadAPIServicer):
    def __init__(self):
        self.key, self.issued = certificates.new_key(), []

    async def FetchJWTSVID(self, request, context):
        assert ("workload.spiffe.io", "true") in tuple(context.invocation_metadata())
        subject = f"spiffe://test/{WORKSPACE}/{SANDBOX}"
        claims = {"sub": subject, "aud": [*request.audience], "exp": int(time.time()) + LIFE_S}
        self.issued.append(jwt.encode(claims, self.key, "ES256", {"kid": "one"}))
        svid = workload_pb2.JWTSVID(spiffe_id=subject, svid=self.issued[-1])
        return workload_pb2.JWTSVIDResponse(svids=[svid])

    @asynccontextmanager
    async def listening(self, socket):
        workload_pb2_grpc.add_SpiffeWorkloadAPIServicer_to_server(self, server := grpc.aio.server())
        server.add_insecure_port(f"unix://{socket}")
        await server.start()
        socket.chmod(0o777)
        try:
            yield
        finally:
            await server.stop(0)
