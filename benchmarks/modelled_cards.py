"""NVIDIA cards that XLA can compile for in their absence, and a model of a program's time on them.

Needs JAX's CUDA plugin, and `ENVIRONMENT` set before JAX starts.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.experimental import topologies

ENVIRONMENT = {
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",
    "JAX_PLATFORMS": "cpu",
}
# The shares of its peak bandwidth and matrix rate that an H100 sustains, assumed for every card.
BANDWIDTH_SHARE, PRODUCT_SHARE = 0.776, 0.698
LAUNCH = 3e-6  # seconds for each kernel


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU, with its peak rates in bytes or operations per second."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # of one multiprocessor
    threads: int  # of one multiprocessor
    memory: float
    bandwidth: float
    bf16: float
    f32: float
    f64: float

    @functools.cached_property
    def device(self) -> jax.Device:
        """A stand-in that programs compile for, but cannot run on."""
        major, minor = self.capability
        description = f"""
            gpu_device_info {{
              threads_per_block_limit: 1024 threads_per_warp: 32
              threads_per_core_limit: {self.threads}
              shared_memory_per_block: 49152 shared_memory_per_core: {self.shared_memory}
              shared_memory_per_block_optin: {self.shared_memory - (1024 if major > 7 else 0)}
              core_count: {self.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
              block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
              memory_bandwidth: {int(self.bandwidth)} l2_cache_size: 52428800
              device_memory_size: {int(self.memory)}
              cuda_compute_capability {{ major: {major} minor: {minor} }}
              registers_per_core_limit: 65536 registers_per_block_limit: 65536
            }}
            platform_name: "CUDA" device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 28 }} runtime_version {{ major: 13 minor: 2 }}
        """
        return topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=description
        ).devices[0]


CARDS = {
    "T4": Card("T4", (7, 5), 40, 65536, 1024, 15.8e9, 0.32e12, 8.1e12, 8.1e12, 0.25e12),
    "A100": Card("A100", (8, 0), 108, 167936, 2048, 42.3e9, 1.555e12, 312e12, 19.5e12, 9.7e12),
    "H100": Card("H100", (9, 0), 132, 233472, 2048, 84.9e9, 3.352e12, 989e12, 67e12, 34e12),
}


class Instruction(NamedTuple):
    """A line of a compiled program."""

    shape: str
    kind: str
    operands: list[str]
    line: str

    def called(self, role: str) -> str | None:
        """The computation that this line names after `role=`."""
        match = re.search(rf"\b{role}=%([^\s,]+)", self.line)
        return match[1] if match else None


class Kernel(NamedTuple):
    seconds: float
    description: str


_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, |$)")
_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "compare", "select", "maximum", "minimum"}


def _dimensions(shape: str) -> list[int]:
    return [int(n) for n in shape[shape.index("[") + 1 : shape.index("]")].split(",") if n]


def _bytes(shape: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))(\[.*?\])", shape)
    return sum(
        math.prod(_dimensions(sizes)) * max(int(bits or 8) // 8, 1) for bits, sizes in arrays
    )


class Program:
    """A compiled program, as kernels that each take the longer of their traffic and their work."""

    def __init__(self, compiled: jax.stages.Compiled, card: Card) -> None:
        self.card, text = card, compiled.as_text() or ""
        self.entry = re.findall(r"^ENTRY %(\S+)", text, re.M)[0]
        self.computations = {
            name: {
                match[1]: Instruction(match[2], match[3], re.findall(r"%([^\s,]+)", match[4]), line)
                for line in body.splitlines()
                if (match := _LINE.match(line))
            }
            for name, body in re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S)
        }

    def kernels(self, name: str | None = None) -> list[Kernel]:
        """Those of one computation, or of the whole. A loop of unknown length counts once."""
        body, kernels = self.computations[name or self.entry], list[Kernel]()
        for instruction in body.values():
            if instruction.kind == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)"', instruction.line)
                kernels += [
                    kernel._replace(seconds=kernel.seconds * (int(trips[1]) if trips else 1))
                    for kernel in self.kernels(instruction.called("body"))
                ]
            elif instruction.kind == "conditional":
                branches = re.findall(r"branch_computations=\{(.*?)\}", instruction.line)[0]
                kernels += max(map(self.kernels, re.findall(r"%([^\s,]+)", branches)), key=total)
            elif instruction.kind not in _NO_KERNEL:
                moving = self._traffic(instruction, body) / self.card.bandwidth / BANDWIDTH_SHARE
                seconds = max(moving, self._work(instruction, body)) + LAUNCH
                source = "".join(re.findall(r'op_name="(.*?)"', instruction.line))
                kernels.append(Kernel(seconds, f"{instruction.shape[:50]} {source[-60:]}"))
        return kernels

    def outer_loop(self) -> list[Kernel]:
        """The kernels of one turn of the program's dearest loop."""
        loops = [i for i in self.computations[self.entry].values() if i.kind == "while"]
        return max((self.kernels(loop.called("body")) for loop in loops), key=total)

    def _traffic(self, instruction: Instruction, body: dict[str, Instruction]) -> int:
        """Bytes read and written. Picking from an array reads at most four times what it picks."""
        read = sum(_bytes(body[name].shape) for name in set(instruction.operands))
        written = _bytes(instruction.shape)
        fused = self.computations.get(instruction.called("calls") or "", {})
        updates = [i for i in fused.values() if i.kind == "dynamic-update-slice"]
        if updates:  # which are made in place
            written = sum(_bytes(fused[update.operands[1]].shape) for update in updates)
        if updates or any(i.kind in ("gather", "dynamic-slice") for i in fused.values()):
            read = min(read, 4 * written)
        return read + written

    def _work(self, instruction: Instruction, body: dict[str, Instruction]) -> float:
        """Seconds of matrix products, and of arithmetic on single numbers."""
        shapes = [body[name].shape for name in instruction.operands]
        if instruction.kind == "fusion":
            fused = self.computations[instruction.called("calls") or ""]
            return sum(self._work(part, fused) for part in fused.values())
        if "mosaic_gpu" in instruction.line:  # either of ours makes two products of P and W
            operations = 4 * math.prod(_dimensions(shapes[0])) * _dimensions(shapes[1])[1]
            return operations / self.card.bf16 / PRODUCT_SHARE
        if axes := re.search(r'lhs_contracting_dim\w+"?[=:][{\[](.*?)[}\]]', instruction.line):
            depth = math.prod(_dimensions(shapes[0])[int(a)] for a in re.findall(r"\d+", axes[1]))
            operations = 2 * math.prod(_dimensions(instruction.shape)) * depth
            rate = getattr(self.card, shapes[0].partition("[")[0], self.card.f32)
            return operations / rate / PRODUCT_SHARE
        if instruction.kind in _ARITHMETIC or instruction.kind == "reduce":
            # The peak counts a fused multiply and add as two, which few of these can use.
            rate = (self.card.f64 if shapes[0].startswith("f64") else self.card.f32) / 2
            return math.prod(_dimensions(shapes[0])) / rate
        return 0.0


def total(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)
