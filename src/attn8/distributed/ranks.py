"""What the ranks know of each other, and how they trade tensors."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


@dataclass
class Ranks:
    group: Any
    timeout: timedelta
    device: torch.device

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.queries: list[int] = []  # Each rank's number of them; likewise keys.
        self.keys: list[int] = []
        # NCCL makes the GPU's stream wait, unless it is given a timeout: then it stops the host.
        self.waits_on_stream = self.device.type == "cuda" and "nccl" in dist.get_backend(self.group)
        self._unfinished: list[Any] = []

    def wait(self, works: Sequence[Any]) -> None:
        """Whatever this rank does next comes after these transfers."""
        self._unfinished += works
        if not self.waits_on_stream:
            return self.finish()
        with self._naming_losses():
            for work in works:
                work.wait()

    def finish(self) -> None:
        """Holds the host until every transfer has ended, or the timeout has passed."""
        works, self._unfinished = self._unfinished, []
        with self._naming_losses():
            for work in works:
                work.wait(self.timeout)

    def pass_between(
        self, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]
    ) -> list[Any]:
        """Starts sending and receiving contiguous tensors, by the other rank."""
        transfers = [
            dist.P2POp(transfer, data, group=self.group, group_peer=peer)
            for transfer, parts in ((dist.isend, outgoing), (dist.irecv, incoming))
            for peer, data in parts.items()
            if data.numel()
        ]
        with self._naming_losses():
            return dist.batch_isend_irecv(transfers) if transfers else []

    def exchange(
        self, parts: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]]
    ) -> Callable[[], list[torch.Tensor]]:
        """Starts sending part i to rank i. The function returned waits for what the others sent."""
        sent, sizes = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
        outgoing = torch.cat([part.flatten() for part in parts])
        incoming = outgoing.new_empty(sum(sizes))
        if self.device.type == "cpu":
            # A collective of gloo's that has timed out goes on in a thread, which blocks the exit.
            sending, receiving = dict(enumerate(outgoing.split(sent))), incoming.split(sizes)
            receiving[self.rank].copy_(sending.pop(self.rank))
            works = self.pass_between(sending, {peer: receiving[peer] for peer in sending})
        else:
            works = [dist.all_to_all_single(incoming, outgoing, sizes, sent, self.group, True)]

        def receive() -> list[torch.Tensor]:
            self.wait(works)
            return [x.view(shape) for x, shape in zip(incoming.split(sizes), shapes, strict=True)]

        return receive

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's x, for the host to read."""
        parts = self.exchange([x] * self.size, [x.shape] * self.size)()
        self.finish()
        return torch.stack(parts)

    @contextlib.contextmanager
    def _naming_losses(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} lost another rank, which died or did not join within "
                f"{self.timeout.total_seconds():g} s: {error}"
            ) from error


def starts(lengths: list[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]
