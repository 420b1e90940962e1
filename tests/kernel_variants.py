"""The kernels under test: compiled on a GPU that can run them, and interpreted on a CPU."""

import dataclasses
import unittest

import jax

import maskattn


@dataclasses.dataclass(frozen=True)
class Variant:
    """Kernels that share their way of moving and multiplying tiles.

    Attributes:
      config: Selects them on a machine without a GPU.
      target: The GPU that `benchmarks.offline` compiles them for.
      on_gpu: For each major compute capability that can run them, the `family` to ask for.
    """

    config: maskattn.Pallas
    target: str
    on_gpu: dict[int, str | None]

    def implementation(self, **changes):
        """Skips the calling test on a GPU that cannot run this variant."""
        device = jax.devices()[0]
        if device.platform != "gpu":
            return dataclasses.replace(self.config, interpret=True, **changes)
        major = int(device.compute_capability.split(".")[0])
        if major not in self.on_gpu:
            raise unittest.SkipTest(f"{device.device_kind} does not run these kernels.")
        return dataclasses.replace(self.config, arch=None, family=self.on_gpu[major], **changes)


SM90 = Variant(maskattn.Pallas("sm90"), "h100", {9: None})
SM90_REPRODUCIBLE = Variant(maskattn.Pallas("sm90", reproducible=True), "h100", {9: None})
MMA_TMA = Variant(maskattn.Pallas("sm120"), "rtx5090", {9: "mma", 10: "mma", 11: None, 12: None})
MMA_CP_ASYNC = Variant(maskattn.Pallas("sm89"), "l4", {8: None})
SM100 = Variant(maskattn.Pallas("sm100"), "b200", {10: None})
SM100_REPRODUCIBLE = Variant(maskattn.Pallas("sm100", reproducible=True), "b200", {10: None})
ALL = SM90, SM90_REPRODUCIBLE, SM100, SM100_REPRODUCIBLE, MMA_TMA, MMA_CP_ASYNC
