"""Cross-compile C exports for a Cortex-M4, and write their sizes into the docs.

It needs the extra `c`, and Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import caffepg
from benchmarks import report
from caffepg.interop.compare.peer_options import unscaled

FLAGS = "-std=c99 -Os -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
# The linker keeps only policy_forward and what that calls, which includes parts of libm.
LINK = "-ffunction-sections -fdata-sections -nostartfiles -Wl,--gc-sections,-e,policy_forward"


def camera() -> gym.Env:
    """Return an env with the spaces of a small grey camera and two actions."""
    space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda _: space.sample(), space
    )


POLICIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "CartPole, 16-16 MLP": ("CartPole-v1", {"net_arch": [16, 16]}),
    "Pendulum, 64-64 MLP with a normaliser": ("Pendulum-v1", {"normalize_obs": True}),
    "CartPole, `lstm`": ("CartPole-v1", {"net": "lstm"}),
    "8 × 8 grey image, `small_cnn`": (camera, {"net": "small_cnn"}),
}


def output(command: str, folder: str) -> str:
    return subprocess.check_output(f"arm-none-eabi-{command}".split(), cwd=folder, text=True)


def sizes(env: Any, options: dict[str, Any]) -> list[int]:
    """Return the bytes of flash, of static RAM and of stack that `policy_forward` needs."""
    with caffepg.Agent(
        env, seed=0, **unscaled(options)
    ) as agent, tempfile.TemporaryDirectory() as folder:
        agent.collect(8)  # This gives a normaliser its statistics.
        caffepg.export(agent.policy, folder, c=True)
        output(f"gcc {FLAGS} {LINK} -fstack-usage -c policy.c", folder)
        output(f"gcc {FLAGS} {LINK} --specs=nano.specs policy.o -lm -o policy.elf", folder)
        text, data, bss = map(int, output("size policy.elf", folder).splitlines()[1].split()[:3])
        frames = re.findall(r":(\w+)[^:\t]*\t(\d+)", Path(folder, "policy.su").read_text())
    # The stack holds the frames of the entry points, and that of one operator at a time.
    outer = sum(int(size) for name, size in frames if name in ("policy_forward", "net"))
    inner = max((int(size) for name, size in frames if name.startswith("node")), default=0)
    return [text + data, data + bss, outer + inner]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(output("gcc --version", ".").splitlines()[0])
    rows = [[name, *(f"{n:,}" for n in sizes(*policy))] for name, policy in POLICIES.items()]
    report.table("microcontroller", ["policy", "flash", "static RAM", "stack"], rows)


if __name__ == "__main__":
    main()
