"""The demo's sandboxes: a real `Fence` for each."""

from dataclasses import dataclass, field
from typing import Any

from coordinator import Fence, Fenced, PublicKey, SigningKey
from coordinator.dev.local.rpc import FENCE_CALLS


@dataclass
class DemoRuntime:
    fence: Fence
    receipts: set[int] = field(default_factory=set)
    writes: list[tuple[int, str, str]] = field(default_factory=list)
    """The epoch, replica and policy of each write that the fence let through."""

    def answer(self, call: str, *arguments: Any) -> Any:
        if call == "write":
            epoch, replica, policy = arguments
            self.fence.check(epoch)
            return self.writes.append((epoch, replica, policy))
        if call not in FENCE_CALLS:
            raise Fenced("no such call")
        result = getattr(self.fence, call)(*arguments)
        if call == "accept":
            self.receipts.add(self.fence.epoch)
        return result


class DemoRuntimes(dict[str, DemoRuntime]):
    def add(self, sandbox: str, root: PublicKey) -> PublicKey:
        key = SigningKey.generate()
        self[sandbox] = DemoRuntime(Fence(key, root=root, sandbox=sandbox))
        return key.public

    def answer(self, sandbox: str, call: str, *arguments: Any) -> Any:
        return self[sandbox].answer(call, *arguments)
