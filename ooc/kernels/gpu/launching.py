"""The settings of a kernel launch."""

from typing import Any, NamedTuple


class TileShape(NamedTuple):
    """The work of one program: `length` rows of the output, and `depth` terms of their sums in each iteration."""

    length: int
    depth: int
    warp_count: int
    stage_count: int = 3

    def get_launch_options(self) -> dict[str, Any]:
        """Return the keywords of a kernel call. Kernels take `LENGTH` and `DEPTH`, and use integer arithmetic alone."""
        return {
            "LENGTH": self.length,
            "DEPTH": self.depth,
            "num_warps": self.warp_count,
            "num_stages": self.stage_count,
            "enable_fp_fusion": False,
        }
