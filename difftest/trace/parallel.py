"""The parallel sizes of one engine, and the place of each of its ranks."""

from dataclasses import dataclass
from typing import NamedTuple


class Place(NamedTuple):
    replica: int
    stage: int
    tensor_rank: int


@dataclass(frozen=True)
class Parallel:
    """The sizes. Ranks are numbered by replica, then by pipeline stage, then by tensor-parallel rank."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: int = 1
    """How many of the ranks each layer's experts are split over. It adds no rank."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def tensor_only(self) -> bool:
        return self.pipeline == self.data == self.expert == 1

    @property
    def sampling_rank(self) -> int:
        """The first rank that samples: the one in the last stage of the first replica."""
        return (self.pipeline - 1) * self.tensor

    def place(self, rank: int) -> Place:
        group, tensor_rank = divmod(rank, self.tensor)
        return Place(*divmod(group, self.pipeline), tensor_rank)

    def name_of(self, rank: int) -> str:
        """Return a rank's name in messages, such as "rank 1 of pipeline stage 0"."""
        place = self.place(rank)
        parts = [f"rank {place.tensor_rank}"] * (self.tensor > 1)
        parts += [f"pipeline stage {place.stage}"] * (self.pipeline > 1)
        parts += [f"replica {place.replica}"] * (self.data > 1)
        return " of ".join(parts) or f"rank {rank}"

    def in_words(self) -> str:
        """Return the sizes above 1 by their case keys, such as "tensor_parallel 2 and data_parallel 4"."""
        return " and ".join(f"{kind}_parallel {size}" for kind, size in vars(self).items() if size > 1)
