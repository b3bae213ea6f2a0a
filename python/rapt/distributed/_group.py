"""A process group, and the only three ways in which its ranks talk."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from rapt._errors import ArgumentError, Error, UnsupportedError, wrong_type

# Far from the tags that a program would choose for messages of its own.
_FIRST_TAG = 0x52415000


class CommunicationError(Error, RuntimeError):
    """Another rank has died, or did not answer within the group's timeout."""

    __module__ = "rapt.distributed"


class Group:
    def __init__(self, handle: object) -> None:
        if not dist.is_available():
            raise UnsupportedError("this build of PyTorch has no torch.distributed")
        if not dist.is_initialized():
            raise ArgumentError(
                "there is no process group; expected torch.distributed.init_process_group() first"
            )
        if isinstance(handle, int) and handle == dist.GroupMember.NON_GROUP_MEMBER:
            raise ArgumentError(f"group does not hold rank {dist.get_rank()}; expected its own")
        if handle is not None and not isinstance(handle, dist.ProcessGroup):
            raise wrong_type("group", handle, "a torch.distributed.ProcessGroup, or None")
        self._handle = handle
        self.rank = dist.get_rank(handle)
        self.size = dist.get_world_size(handle)
        pairs = (entry.split(":") for entry in dist.get_backend_config(handle).split(","))
        # Gloo lists GPUs, but cannot send from one to another.
        self._devices = {kind for kind, name in pairs if kind == "cpu" or name != "gloo"}

    @property
    def message_device(self) -> str:
        """For what the host must read. On the CPU that waits for no GPU."""
        return "cpu" if "cpu" in self._devices else "cuda"

    def check_carries(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.device.type not in self._devices:
            raise ArgumentError(
                f"{name} is on {tensor.device.type}, but the group sends only from "
                f"{', '.join(sorted(self._devices))}; expected gloo for CPUs, or NCCL for GPUs"
            )

    def all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor. They have one shape, and are small: the back ends allocate a second
        copy of them all, and a rank that could not would fail alone."""
        parts = [torch.empty_like(own) for _ in range(self.size)]
        with self._reporting():
            dist.all_gather(parts, own, group=self._handle)
        return parts

    def broadcast(self, tensor: torch.Tensor, rank: int) -> None:
        """Overwrites a contiguous tensor with that rank's. It allocates nothing."""
        data = tensor.view(-1).view(torch.uint8)  # No back end sends every type.
        with self._reporting():
            dist.broadcast(data, self._global_rank(rank), group=self._handle)

    def pass_on(
        self, leaving: Sequence[torch.Tensor], arriving: Sequence[torch.Tensor], channel: int
    ) -> Callable[[], None]:
        """Starts sending to the next rank and receiving from the one before. The result waits for
        both. Up to two tensors go each way, as many on every rank, and passes that overlap need
        different channels."""
        # Empty tensors are sent too. NCCL may hang unless every rank joins a group's first batch.
        ends = ((dist.isend, leaving, 1), (dist.irecv, arriving, -1))
        operations = [
            dist.P2POp(move, tensor, self._neighbour(way), self._handle, _FIRST_TAG + tag)
            for move, tensors, way in ends
            for tag, tensor in enumerate(tensors, 2 * channel)
        ]
        with self._reporting():
            requests = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            with self._reporting():
                for request in requests:
                    request.wait()

        return wait

    def _neighbour(self, way: int) -> int:
        return self._global_rank((self.rank + way) % self.size)

    def _global_rank(self, rank: int) -> int:
        return rank if self._handle is None else dist.get_global_rank(self._handle, rank)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise CommunicationError(
                f"rank {self.rank} of {self.size} has lost touch with its group. Most often "
                "another rank has died, or did not make this call within the group's timeout. "
                f"torch.distributed says:\n  {error}"
            ) from error
