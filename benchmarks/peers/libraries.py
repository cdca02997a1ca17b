"""Lists the libraries that the benchmarks time, and refuses the options that one cannot match."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from caffepg.interop.compare import race
from caffepg.interop.compare.peer_options import OF_ALL, OF_DDPG, SHARED

LAUNCHER = Path(__file__).resolve().with_name("run")
LIBRARIES = {
    "caffepg": race.CAFFEPG,
    "sb3": race.SB3,
    "sbx": race.Library("SBX", "sbx", "benchmarks.peers.train_sbx"),
    "rltools": race.Library("RLtools", "rltools", "benchmarks.peers.train_rltools"),
    "rejax": race.Library("Rejax", "rejax", "benchmarks.peers.train_rejax"),
}

_PLAIN = {"steps", "seed", "batch_size", "learning_rate", "gamma"}
_PLAIN_PPO = {*_PLAIN, "n_envs", "n_steps", "n_epochs", "gae_lambda", "clip_range", "ent_coef"}
_PLAIN_REPLAY = {*_PLAIN, "buffer_size", "learning_starts", "tau", "log_freq"}
_SBX_REPLAY = {*_PLAIN_REPLAY, "train_freq", "gradient_steps", "n_steps", "n_envs", "net_arch"}
_EXPLORATION = {name for name in SHARED["dqn"] if name.startswith("exploration")}
# The other libraries run only these algorithms, and they take only these options.
_OF_OTHERS = {
    "sbx": {
        "ppo": {*OF_ALL, *SHARED["ppo"]},
        "sac": {*_SBX_REPLAY, *OF_DDPG, "ent_coef", "target_entropy"},
        "dqn": {*_SBX_REPLAY, *_EXPLORATION, "target_update_interval"},
    },
    "rltools": {"ppo": _PLAIN_PPO, "sac": {*_PLAIN_REPLAY, "net_arch"}},
    "rejax": {"ppo": _PLAIN_PPO, "sac": {*_PLAIN_REPLAY, "net_arch"}},
}


def _check_options(name: str, algorithm: str, options: dict[str, Any]) -> None:
    """Refuse an algorithm or an option that a library other than Stable-Baselines3 lacks."""
    known = _OF_OTHERS.get(name)
    title = LIBRARIES[name].title
    if known and algorithm not in known:
        raise SystemExit(f"{title} runs only {', '.join(known)} here, and not {algorithm}")
    if known and options.keys() - known[algorithm]:
        raise SystemExit(
            f"{title} runs {algorithm} only with {', '.join(sorted(known[algorithm]))}"
        )


def run(name: str, algorithm: str, env: str, options: dict[str, Any], **how: Any) -> dict[str, Any]:
    """Call `race.run` for the named library, in the peers' environment if this Python lacks it."""
    _check_options(name, algorithm, options)
    return race.run(LIBRARIES[name], algorithm, env, options, peer_launcher=LAUNCHER, **how)
