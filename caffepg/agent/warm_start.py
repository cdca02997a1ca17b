"""The run that a new one starts from."""

from __future__ import annotations

from typing import Any

import numpy as np

from caffepg.agent.model import Model
from caffepg.config import sources
from caffepg.envs.make import is_object
from caffepg.errors import CaffePGError, log
from caffepg.runs import checkpoints, directory
from caffepg.spaces.observations import Inputs

_OF_THE_NET = ("net", "critic_net", "blobs", "net_arch", "activation", "sequence_length")
_OF_THE_ACTIONS = ("distribution", "squash", "use_sde", "sde_sample_freq", "concentration")
_OF_THE_UNITS = ("normalize_obs", "normalize_reward", "reward_scale", "clip_reward")
_OF_THE_ENV = ("wrappers", "frame_stack")


class WarmStart:
    def __init__(self, path: Any) -> None:
        self.path = directory.as_path(path)
        self._checkpoint, self._config = directory.open_run(self.path)

    def options(self, env: Any) -> dict[str, Any]:
        """Those that make the same net, which sees `env` as the run saw its own."""
        names = [*_OF_THE_NET, *_OF_THE_ACTIONS, *_OF_THE_UNITS]
        if not is_object(env):
            names += _OF_THE_ENV
        if env == self._config.env:
            names.append("env_kwargs")
        saved = self._config.options
        options = {name: saved[name] for name in names if name in saved}
        for name in ("net", "critic_net"):
            if sources.is_own_file(name, options[name]):
                options[name] = str(self.path / options[name])
        if options.get("concentration"):  # where its schedule has ended
            options["concentration"] = options["concentration"][-1:]
        return {**options, "log_std_init": None}

    def reward_statistics(self) -> dict[str, Any] | None:
        state = checkpoints.unpack(self._checkpoint.files)
        return (
            state["ranks"][0]["collector"]["rewards"] if "ranks" in state else state.get("rewards")
        )

    def copy_into(self, model: Model) -> None:
        """Give `model` the run's weights and normaliser. It must then act as the run's does."""
        checkpoint = self._checkpoint
        source = Model.from_files(checkpoint.files, str(checkpoint.path), checkpoint.source)
        try:
            source.check_reads(model.codecs, "the env")
        except CaffePGError as error:
            raise CaffePGError(f"cannot start from {self.path}: {error}") from None
        if bool(source.normalizer) != bool(model.normalizer):
            raise self._misfit(f"it has normalize_obs: {bool(source.normalizer)}")
        model.normalizer = source.normalizer

        shapes = {name: array.shape for name, array in model.params.items()}
        kept = {name: w for name, w in source.params.items() if shapes.get(name) == w.shape}
        model.parameters.assign(kept)
        self._check_acts_alike(source, model)
        fresh = dict.fromkeys(name.rpartition(".")[0] for name in shapes if name not in kept)
        start = f"starting from {self.path}, at its step {int(checkpoint.path.name):,}"
        log.info("%s%s", start, f"; these layers are new: {', '.join(fresh)}" if fresh else "")

    def _check_acts_alike(self, source: Model, model: Model) -> None:
        ours, theirs = model.distribution, source.distribution
        if ours.export_blobs != theirs.export_blobs or ours.width != theirs.width:
            raise self._misfit(f"it predicts {theirs.sizes}, and this run {ours.sizes}")
        if model.actions.squash != source.actions.squash:
            raise self._misfit(f"it has squash: {source.actions.squash}")
        if [type(x.actions) for x in ours.leaves] != [type(x.actions) for x in theirs.leaves]:
            raise self._misfit(
                "one of the two wraps an angle with von_mises, and the other clips it"
            )
        pairs = zip(
            *(one.network.predict(ours.export_blobs, _probe(one), 2) for one in (model, source))
        )
        if not all(np.allclose(new, old, 1e-3, 1e-4, equal_nan=True) for new, old in pairs):
            raise self._misfit("with its weights, this run's net gives other actions than its own")

    def _misfit(self, cause: str) -> CaffePGError:
        return CaffePGError(f"cannot start from {self.path}: {cause}")


def _probe(model: Model) -> Inputs:
    """Two rows of inputs. They are below 1, so an Embed layer takes them as its first index."""
    rng, shapes = np.random.default_rng(0), model.observations.shapes
    inputs = {name: rng.random((2, *shapes[name])) for name in sorted(shapes)}
    return {**inputs, **model.recurrent_state.zeros(2)}
