"""Records a video of a policy."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from caffepg import files
from caffepg.agent.evaluation import EvalSettings, play
from caffepg.agent.policy import Policy
from caffepg.envs.make import EnvOverrides
from caffepg.envs.vec_env import SerialVecEnv
from caffepg.errors import CaffePGError, optional_import

_OWN_PALETTE = ["-filter_complex", "split[a][b];[a]palettegen[p];[b][p]paletteuse"]
_GIF = {"codec": "gif", "pix_fmt_out": "pal8", "macro_block_size": 1, "output_params": _OWN_PALETTE}
_FORMATS: dict[str, dict[str, Any]] = {".mp4": {"macro_block_size": 2}, ".gif": _GIF}


def record(
    policy: Policy, env_id: str, settings: EvalSettings, overrides: EnvOverrides, path: Path
) -> None:
    """Play the first episode of an evaluation, and write it to `path` as .mp4 or .gif."""
    if path.suffix not in _FORMATS:
        raise CaffePGError(f"cannot write a video as {path.name}; use .mp4 or .gif")
    ffmpeg = optional_import("imageio_ffmpeg", "video")
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    draft = path.with_name(f".draft.{path.name}")
    writer: Any = None

    def write_frame() -> None:
        nonlocal writer
        try:
            frame: Any = env.render()
        except Exception as error:
            hint = ""
            if "mujoco" in sys.modules:
                hint = ". Without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"
            raise CaffePGError(f"{env_id} cannot render here: {error!r}{hint}") from error
        if np.ndim(frame) != 3:
            raise CaffePGError(f"{env_id} renders no pictures in the mode rgb_array")
        if writer is None:
            options = {"fps": env.metadata.get("render_fps", 30), "ffmpeg_log_level": "error"}
            options.update(_FORMATS[path.suffix])
            writer = ffmpeg.write_frames(str(draft.resolve()), frame.shape[1::-1], **options)
            writer.send(None)
        writer.send(np.ascontiguousarray(frame, np.uint8))

    env_factory = overrides._replace(render=False).apply(policy.env_factory, env_id)
    with contextlib.closing(env_factory.make(env_id)) as plain:
        modes = plain.metadata.get("render_modes", [])
        takes_mode = "render_mode" in inspect.signature(type(plain.unwrapped)).parameters
    if "rgb_array" not in modes and not takes_mode:
        raise CaffePGError(f"a video needs the render mode rgb_array, and {env_id} has {modes}")
    env = env_factory.make(env_id, render_mode="rgb_array")
    with files.writing(path), contextlib.closing(env):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            vec_env = SerialVecEnv([env], owned=False)
            play(policy.model, vec_env, dataclasses.replace(settings, episodes=1), write_frame)
            writer.close()
            draft.replace(path)
        finally:
            if writer is not None:
                writer.close()
            draft.unlink(missing_ok=True)
