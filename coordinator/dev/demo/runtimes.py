"""The demo's sandboxes: a real `Fence` for each."""

from dataclasses import dataclass, field
from typing import Any

from coordinator import Fence, Fenced, PublicKey, SigningKey


@dataclass
class DemoRuntime:
    key: SigningKey
    fence: Fence
    receipts: set[int] = field(default_factory=set)
    writes: list[tuple[int, str, str]] = field(default_factory=list)
    """The epoch, replica and policy of each write that the fence let through."""

    def answer(self, call: str, arguments: list[Any]) -> str | None:
        match call, arguments:
            case "challenge", []:
                return self.fence.challenge()
            case "accept", [str(grant), str(proof)]:
                receipt = self.fence.accept(grant, proof)
                self.receipts.add(self.fence.epoch)
                return receipt
            case "activate", [str(activation)]:
                self.fence.activate(activation)
            case "write", [int(epoch), str(replica), str(policy)]:
                self.fence.check(epoch)
                self.writes.append((epoch, replica, policy))
            case _:
                raise Fenced("no such call")
        return None


class DemoRuntimes(dict[str, DemoRuntime]):
    def add(self, sandbox: str, root: PublicKey) -> PublicKey:
        key = SigningKey.generate()
        self[sandbox] = DemoRuntime(key, Fence(key, root=root, sandbox=sandbox))
        return key.public

    def answer(self, sandbox: str, call: str, *arguments: Any) -> str | None:
        return self[sandbox].answer(call, list(arguments))
