"""Compiles the GPU's kernels with NVRTC, and holds their machine code to limits. It needs no GPU.

python .ci/kernel_gates.py ROLLGRAPH [--head-dims N...] [--architectures N...]

With --head-dims it compiles every attention kernel for those, and otherwise a sample for each kind.
The source is what `ROLLGRAPH kernels` prints, so ROLLGRAPH_KERNELS and ROLLGRAPH_ATTENTION_TILES apply.
This Python needs the wheels nvidia-cuda-nvrtc, nvidia-cuda-cuobjdump and nvidia-cuda-nvdisasm.
"""

import argparse
import ctypes
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from itertools import product
from pathlib import Path

# A multiprocessor has 65,536 registers: 64 for each of 1,024 threads, or 168 for three blocks of 128.
GENERAL_REGISTERS = 64
THREE_BLOCKS = 168
TWO_BLOCKS = 255
PLAIN = ("attend_forward", "attend_queries_backward", "attend_keys_backward")
FAST = ("flash_forward", "flash_decode", "flash_queries_backward", "flash_keys_backward")
TILED = PLAIN + FAST
GROUPED = ("grouped_forward", "grouped_input_gradient", "grouped_weight_gradient")
# The flags of `rollgraph kernels` for each kind of attention, and the heads that are sampled of it.
KINDS = {"fast": ["--fast"], "plain": [], "f32": ["--exact"]}
SAMPLE = [("fast", 64), ("fast", 128), ("fast", 256), ("plain", 512), ("f32", 128)]
# A bf16 multiplication, `ldmatrix` without and with a transpose, and a 16-byte `cp.async`.
FAST_INSTRUCTIONS = ("HMMA.16816.F32.BF16", "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS")
INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.MULTILINE)

# It breaks every limit, which shows that each gate can fail.
FAULTY = """
extern "C" __global__ void attend_forward(float* out, int at) {
  extern __shared__ float shared[];
  const volatile float* from = at > 0 ? shared : out;
  volatile float indexed[64];
  float live[200];
  _Pragma("unroll") for (int i = 0; i < 200; i++) live[i] = from[i];
  indexed[at] = live[0];
  __syncthreads();
  _Pragma("unroll") for (int i = 0; i < 200; i++) out[i] = live[199 - i] * indexed[at + 1];
}
"""
GATES = {
    "stack",
    "registers",
    "generic access",
    "tensor cores",
    "overlapping loads",
    "fast instructions",
}


@dataclass
class Module:
    """Kernels that are compiled together."""

    label: str
    source: str
    architecture: int
    head_dim: int = 0
    kind: str = "general"


@dataclass
class Kernel:
    name: str
    registers: int
    stack_bytes: int
    instructions: list[str]

    def count(self, *opcodes: str) -> int:
        return sum(instruction.split(".")[0] in opcodes for instruction in self.instructions)

    def has(self, prefix: str) -> bool:
        return any(instruction.startswith(prefix) for instruction in self.instructions)

    def loads_in_flight(self) -> int:
        """The most global loads between two shared stores, in the loop that streams tiles."""
        letters = {"LDG": "L", "STS": "S", "BAR": "|"}
        order = "".join(letters.get(each.split(".")[0], "") for each in self.instructions)
        return max(map(len, re.findall("L+(?=S)", order.partition("|")[2])), default=0)


def wheel_file(wheel: str, pattern: str) -> str:
    try:
        files = metadata.files(wheel) or []
    except metadata.PackageNotFoundError:
        sys.exit(f"error: {wheel} is missing\n\nhint: pip install {wheel}")
    return str(next(file for file in files if file.match(pattern)).locate())


@cache
def nvrtc() -> ctypes.CDLL:
    ctypes.CDLL(wheel_file("nvidia-cuda-nvrtc", "libnvrtc-builtins.so.*"))
    return ctypes.CDLL(wheel_file("nvidia-cuda-nvrtc", "libnvrtc.so.*"))


def cubin(module: Module) -> bytes:
    """Compiles with the one option that the back end gives."""
    library, program = nvrtc(), ctypes.c_void_p()

    def fetch(part: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        library[f"nvrtcGet{part}"](program, contents)
        return contents.raw

    source = module.source.encode()
    library.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(f"--gpu-architecture=sm_{module.architecture}".encode())
    if library.nvrtcCompileProgram(program, 1, options) != 0:
        sys.exit(f"error: {module.label} does not compile:\n{fetch('ProgramLog')[:-1].decode()}")
    return fetch("CUBIN")


def output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def kernels_of(module: Module) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        image = Path(folder, "kernels.cubin")
        image.write_bytes(cubin(module))
        usage = output(wheel_file("nvidia-cuda-cuobjdump", "cuobjdump"), "-res-usage", str(image))
        sass = output(wheel_file("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", str(image))
    _, *sections = re.split(r"^\.text\.(\w+):$", sass, flags=re.MULTILINE)
    code = dict(zip(sections[::2], sections[1::2], strict=True))
    rows = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", usage)
    kernels = [
        Kernel(name, int(registers), int(stack), INSTRUCTION.findall(code[name]))
        for name, registers, stack in sorted(rows)
    ]
    unread = len(kernels) != len(code) or not all(kernel.instructions for kernel in kernels)
    if unread or not kernels or (module.head_dim and not code.keys() & TILED):
        sys.exit(f"error: {module.label} lacks kernels, or NVIDIA's tools print another format")
    return kernels


def register_limit(kernel: Kernel, module: Module) -> int:
    if kernel.name.startswith("delta_sweep_"):
        # A part of a recurrent state stays in registers.
        return THREE_BLOCKS
    if kernel.name in GROUPED:
        return 2 * GENERAL_REGISTERS
    if kernel.name == "gemm_invariant_wide":
        # One block of 256 threads keeps 128 by 128 sums.
        return TWO_BLOCKS
    if kernel.name not in TILED:
        return GENERAL_REGISTERS
    if kernel.name.endswith("backward"):
        is_light = module.head_dim <= 64 and module.kind == "plain"
    elif kernel.name == "flash_decode":
        is_light = module.head_dim <= 128
    else:
        is_light = module.head_dim <= 64 and kernel.name in PLAIN
    return THREE_BLOCKS if is_light else TWO_BLOCKS


def failures(kernel: Kernel, module: Module) -> dict[str, str]:
    """What is wrong with a kernel, by the name of the gate."""
    found = {}
    if kernel.stack_bytes or kernel.count("LDL", "STL"):
        found["stack"] = f"{kernel.stack_bytes} bytes of spills or arrays in local memory"
    if kernel.registers > (limit := register_limit(kernel, module)):
        found["registers"] = f"{kernel.registers}, above {limit}"
    if generic := kernel.count("LD", "ST"):
        found["generic access"] = f"{generic} loads or stores; see ASSUME_GLOBAL in gpu.h"
    if kernel.name in TILED + GROUPED and not kernel.count("HMMA"):
        found["tensor cores"] = "no HMMA"
    if kernel.name in PLAIN:
        # `load` asks for four rows at once, with one instruction for each 32 of up to 128 values.
        due = 4 * math.ceil(min(module.head_dim, 128) / 32)
        if (loads := kernel.loads_in_flight()) < due:
            found["overlapping loads"] = f"{loads} before a shared store, not {due}"
    if kernel.name in FAST and (lacking := [i for i in FAST_INSTRUCTIONS if not kernel.has(i)]):
        found["fast instructions"] = f"no {', '.join(lacking)}"
    return found


def modules(arguments: argparse.Namespace) -> Iterator[Module]:
    command = [arguments.rollgraph, "kernels"]
    chosen = list(product(KINDS, arguments.head_dims or [])) or SAMPLE
    for sm in arguments.architectures:
        yield Module(f"sm_{sm}, general", output(*command), sm)
        for kind, head_dim in chosen:
            if kind != "fast" or (head_dim % 8 == 0 and head_dim <= 256):
                source = output(*command, f"--head-dim={head_dim}", *KINDS[kind])
                yield Module(f"sm_{sm}, head {head_dim}, {kind}", source, sm, head_dim, kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rollgraph", help="the binary")
    parser.add_argument("--head-dims", type=int, nargs="+")
    parser.add_argument("--architectures", type=int, nargs="+", default=[80, 90])
    todo = list(modules(parser.parse_args()))

    faulty = Module("the faulty kernel", FAULTY, 90, 64)
    kernel = kernels_of(faulty)[0]
    caught = failures(kernel, faulty) | failures(replace(kernel, name="flash_forward"), faulty)
    if blind := GATES - caught.keys():
        sys.exit(f"error: a faulty kernel passes these gates: {', '.join(sorted(blind))}")

    errors = []
    print(f"{'module':<24}{'kernel':<26}registers  stack  HMMA  LDSM  LDGSTS")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for module, kernels in zip(todo, pool.map(kernels_of, todo), strict=True):
            for kernel in kernels:
                found = failures(kernel, module)
                errors += [f"{module.label}: {kernel.name}: {g}: {why}" for g, why in found.items()]
                if found or kernel.name in TILED:
                    figures = f"{kernel.registers:>9}{kernel.stack_bytes:>7}"
                    figures += f"{kernel.count('HMMA'):>6}{kernel.count('LDSM'):>6}"
                    figures += f"{kernel.count('LDGSTS'):>8}"
                    print(f"{module.label:<24}{kernel.name:<26}{figures}", flush=True)
    if errors:
        sys.exit("\n".join(f"error: {error}" for error in errors))
    print(f"{len(todo)} modules pass")


if __name__ == "__main__":
    main()
