"""The lines that a run starts with."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path
from typing import Any, Sequence

from caffepg.agent.parts import Parts
from caffepg.backend import spec


def text(algorithm: str, parts: Parts, sources: Sequence[str]) -> str:
    """`sources` say where the settings come from, beside the defaults and the arguments."""
    model, settings, recipe = parts.model, parts.settings, parts.policy.recipe
    env = [
        recipe.id or "an env of this program",
        f"{settings.n_envs} slots",
        *recipe.wrapper_names(),
    ]
    origin = Path(model.graph.origin)
    net = origin.stem if spec.SHIPPED in origin.parents else model.graph.origin
    weights = sum(array.size for array in parts.learner.solver.params)
    lines = {
        "training": f"{algorithm} for {settings.steps:,} steps, seed {settings.seed}",
        "env": ", ".join(env),
        "observes": _short(model.observations.space),
        "acts in": _short(model.actions.space),
        "net": f"{net}, {weights:,} weights, predicts {', '.join(model.outputs.sizes)}",
        "settings": ", ".join(sources),
    }
    return "\n".join(f"{name:9}{line}" for name, line in lines.items())


def _short(space: Any) -> str:
    """A Box's bounds can fill a screen."""
    without_arrays = re.sub(r"Box\(\[[^(]{60,}\], (?=\()", "Box(..., ", str(space))
    return textwrap.shorten(without_arrays, 200, placeholder=" ...")
