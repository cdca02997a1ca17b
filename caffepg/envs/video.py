"""Records a video of an env."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np

from caffepg import files
from caffepg.envs.source import EnvSource
from caffepg.envs.vec_env import SerialVecEnv
from caffepg.errors import CaffePGError, optional_import

_OWN_PALETTE = ["-filter_complex", "split[a][b];[a]palettegen[p];[b][p]paletteuse"]
_GIF = {"codec": "gif", "pix_fmt_out": "pal8", "macro_block_size": 1, "output_params": _OWN_PALETTE}
_FORMATS: dict[str, dict[str, Any]] = {".mp4": {"macro_block_size": 2}, ".gif": _GIF}


@contextlib.contextmanager
def recording(source: EnvSource, path: Path) -> Iterator[tuple[SerialVecEnv, Callable[[], None]]]:
    """Yield one env, and a function that adds its current picture to the video at `path`."""
    if path.suffix not in _FORMATS:
        raise CaffePGError(f"cannot write a video as {path.name}; use .mp4 or .gif")
    ffmpeg = optional_import("imageio_ffmpeg", "video")
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    draft = path.with_name(f".draft.{path.name}")
    name = source.id or "the env"
    writer: Any = None

    def write_frame() -> None:
        nonlocal writer
        try:
            frame: Any = env.render()
        except Exception as error:
            hint = ""
            if "mujoco" in sys.modules:
                hint = ". Without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"
            raise CaffePGError(f"{name} cannot render here: {error!r}{hint}") from error
        if np.ndim(frame) != 3:
            raise CaffePGError(f"{name} renders no pictures in the mode rgb_array")
        if writer is None:
            options = {"fps": env.metadata.get("render_fps", 30), "ffmpeg_log_level": "error"}
            options.update(_FORMATS[path.suffix])
            writer = ffmpeg.write_frames(str(draft.resolve()), frame.shape[1::-1], **options)
            writer.send(None)
        writer.send(np.ascontiguousarray(frame, np.uint8))

    with files.writing(path), contextlib.closing(_rendering(source)) as vec_env:
        env = vec_env.envs[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield vec_env, write_frame
            writer.close()
            draft.replace(path)
        finally:
            if writer is not None:
                writer.close()
            draft.unlink(missing_ok=True)


def _rendering(source: EnvSource) -> SerialVecEnv:
    """Return one env in the render mode rgb_array. Only an env id can be given that mode."""
    if source.id:
        with contextlib.closing(source.make()) as plain:
            modes = plain.metadata.get("render_modes", [])
            takes_mode = "render_mode" in inspect.signature(type(plain.unwrapped)).parameters
        if "rgb_array" not in modes and not takes_mode:
            cause = f"a video needs the render mode rgb_array, and {source.id} has {modes}"
            raise CaffePGError(cause)
        return SerialVecEnv([source.rendering("rgb_array").make()], owned=True)
    vec_env = source.make_vec_env(1)
    if isinstance(vec_env, SerialVecEnv) and vec_env.envs[0].render_mode == "rgb_array":
        return vec_env
    vec_env.close()
    raise CaffePGError("a video needs an env id, or a single env whose render_mode is 'rgb_array'")
