"""Where a rank stands among the parallel dimensions, and which duties follow from that."""

from dataclasses import dataclass, field

from nemo_mm.engine.machine import Machine
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.shards import Placement


@dataclass
class MeshPosition:
    """A rank's coordinates in the device mesh. By default it holds the whole model."""

    machine: Machine
    dims: ParallelDims = field(default_factory=ParallelDims)
    tp_rank: int = 0
    cp_rank: int = 0
    pp_rank: int = 0
    dp_rank: int = 0
    expert_dp_rank: int = 0

    @property
    def reports_metrics(self) -> bool:
        """Return whether this rank counts its losses, of which other ranks hold equal copies."""
        return self.tp_rank == self.cp_rank == 0

    @property
    def frame_rank(self) -> int:
        """Return this rank's place among those that divide a micro-batch's frames."""
        return self.cp_rank * self.dims.tp + self.tp_rank

    @property
    def is_first_replica(self) -> bool:
        """Return whether this rank belongs to the first replica of the weights, experts aside."""
        return self.dp_rank == self.cp_rank == 0

    def owns(self, placement: Placement) -> bool:
        """Return whether, of all ranks that hold a parameter, this one counts and saves it."""
        is_expert = ".experts." in placement.key
        is_first = self.expert_dp_rank == 0 if is_expert else self.is_first_replica
        return is_first and not placement.is_copy
