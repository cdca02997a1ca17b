"""Filming a policy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from caffepg import files
from caffepg.envs.pools import SerialPool
from caffepg.errors import CaffePGError, optional_import
from caffepg.evaluation import play
from caffepg.policy import Policy


def record(policy: Policy, env_id: str, seed: int, path: Path) -> None:
    """Write the episode that starts from `seed` as .mp4, .webm or .gif."""
    if path.suffix not in (".mp4", ".webm", ".gif"):
        raise CaffePGError(f"cannot write a video as {path.name}; use .mp4, .webm or .gif")
    ffmpeg = optional_import("imageio_ffmpeg", "video")
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    draft = path.with_name(f".draft.{path.name}")
    writer: Any = None

    def film() -> None:
        nonlocal writer
        try:
            frame: Any = env.render()
        except Exception as error:  # such as MuJoCo without a display
            raise CaffePGError(f"{env_id} cannot render here: {error!r}") from error
        if np.ndim(frame) != 3:
            raise CaffePGError(f"{env_id} renders no pictures in the mode rgb_array")
        if writer is None:
            codec = {".mp4": "libx264", ".webm": "libvpx-vp9", ".gif": "gif"}[path.suffix]
            pixels = "rgb8" if codec == "gif" else "yuv420p"
            fps, size = env.metadata.get("render_fps", 30), frame.shape[1::-1]
            writer = ffmpeg.write_frames(
                str(draft.resolve()), size, "rgb24", pixels, fps, codec=codec, macro_block_size=2
            )
            writer.send(None)
        writer.send(np.ascontiguousarray(frame, np.uint8))

    env = policy._recipe.make(env_id, render_mode="rgb_array")
    with files.writing(path), contextlib.closing(env):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            play(policy._model, SerialPool([env], owned=False), 1, seed, film)
            writer.close()
            draft.replace(path)
        finally:
            if writer is not None:
                writer.close()
            draft.unlink(missing_ok=True)
