"""Learn a runtime's key, and have the API server confirm which pod that runtime is in.

The runtime gives its pod's token only to the controller's key, over a connection on which it has
proved its own. The agent cannot read that token, so it cannot enrol a key of its own.
"""

import asyncio

import msgspec

from coordinator.controller import names
from coordinator.controller.api_server import ApiServer
from coordinator.controller.objects import Pod
from coordinator.controller.work_queue import Waiting
from coordinator.protocol.keys import PublicKey, SigningKey
from coordinator.proxy.policy.hosts import Destination
from coordinator.proxy.supervisor.runtime_dialer import in_words
from coordinator.proxy.wire import messages as m
from coordinator.proxy.wire.channel import Channel, ChannelStream
from coordinator.proxy.wire.identity import identity_of
from coordinator.proxy.wire.streams import MessageStream
from coordinator.tasks import background

DIAL_S = 3.0
_POD_UID = "authentication.kubernetes.io/pod-uid"


async def runtime_key(api: ApiServer, own: SigningKey, pod: Pod, address: Destination) -> PublicKey:
    try:
        async with asyncio.timeout(DIAL_S):
            key, token = await _ask(own, address)
    except OSError as error:
        why = f"cannot enrol the runtime at {address}: {in_words(error)}"
        raise Waiting("runtime_unreachable", why) from None
    review = {"spec": {"token": token, "audiences": [names.AUDIENCE]}}
    answer = await api.call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", review)
    status = msgspec.json.decode(answer)["status"]
    is_valid = status.get("authenticated") and names.AUDIENCE in status.get("audiences", ())
    if not is_valid or status["user"].get("extra", {}).get(_POD_UID) != [pod.metadata.uid]:
        raise Waiting("token_refused", f"what answers at {address} does not hold this pod's token")
    return key


async def _ask(own: SigningKey, address: Destination) -> tuple[PublicKey, str]:
    tls, key = await identity_of(own).meet(address)
    opened = asyncio.Queue[ChannelStream](1)
    with tls:
        async with background(Channel(tls, is_supervisor=True).run(opened.put)):
            messages = MessageStream(await opened.get())
            await messages.send(m.Enrol())
            m.expect(m.Challenge, await messages.receive())
            return key, m.expect(m.PodToken, await messages.receive()).token
