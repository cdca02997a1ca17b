"""Checks an import by playing seeded episodes with the model and with the run.

The model plays first, and its episodes are recorded. The run's policy must then choose the recorded
actions, and the run's env must answer those actions with the recorded observations, lengths and
scores. Both sides take the model's actions, so a rounding error cannot grow during an episode.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
from typing import Any, Iterator

import numpy as np
from gymnasium import spaces

from caffepg.agent.policy import Policy, encode
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3 import envs, net, normalizers, wrappers
from caffepg.interop.sb3.envs import EnvSetup, by_key, parts

_EPISODES, _STEPS = 2, 1000  # The check ends after so many episodes, or so many steps in all.
_MASKS = "action_masks"
_GAME_IS_OVER = "was_real_done"  # Unless this is set, EpisodicLifeEnv's reset is only a step.
# During the check, these attributes keep a wrapper from learning from the episodes or logging them.
_WHILE_PLAYING: dict[str, dict[str, Any]] = {
    "VecNormalize": {"training": False, "norm_reward": False},
    "NormalizeObservation": {"_update_running_mean": False},
    "NormalizeReward": {"_update_running_mean": False},
    "VecMonitor": {"results_writer": None, "episode_count": 0},
    "Monitor": {
        **{"results_writer": None, "allow_early_resets": True, "total_steps": 0},
        **{"episode_returns": [], "episode_lengths": [], "episode_times": [], "needs_reset": True},
    },
}


@dataclasses.dataclass
class Episode:
    """An episode, or its start. For each action it has an observation, in the run's form.

    It has an action mask for each action too, if the model obeys masks.
    """

    seed: int
    obs: list[Any] = dataclasses.field(default_factory=list)
    actions: list[Any] = dataclasses.field(default_factory=list)
    masks: list[Any] = dataclasses.field(default_factory=list)
    score: float = 0.0
    end: str = "goes on"
    offers_masks: bool = False

    def add_outcome(self, reward: Any, terminated: bool, truncated: bool, info: Any) -> bool:
        """Add what a step has returned, and return whether the episode is over."""
        self.score += float(np.sum(reward))
        self.offers_masks |= "action_mask" in info
        if terminated or truncated:
            self.end = "terminates" if terminated else "is truncated"
            if isinstance(info.get("episode"), dict) and "r" in info["episode"]:
                self.score = float(np.sum(info["episode"]["r"]))
        return bool(terminated or truncated)


def checked(model: Any, policy: Policy, setup: EnvSetup, is_given: bool) -> EnvSetup:
    """Raise an error unless the policy acts as the model does, and check the run's env.

    Args:
        model: The Stable-Baselines3 model.
        policy: The converted policy.
        setup: The run's env.
        is_given: Whether the user has named the env or its options. An env that differs from the
            model's is then an error. Otherwise the run is left without an env.

    Returns:
        `setup`, without its env if that env is not the model's.
    """
    from stable_baselines3.common.vec_env import DummyVecEnv

    vec_env = model.get_env()
    if vec_env is None and setup.id is None:
        return setup
    with contextlib.ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        if vec_env is None:
            vec_env = stack.enter_context(contextlib.closing(DummyVecEnv([setup.make])))
        else:
            stack.enter_context(_undisturbed(model))
        episodes = _recorded(model, vec_env, setup)
        for episode in episodes:
            _check_actions(policy, episode)
        _warn_of_masks(model, policy, episodes[0])
        if setup.id is None or setup.record is None:
            return setup
        difference = _difference_of_env(setup, episodes)
        if difference is None:
            return setup
        repeats = not any(map(_difference, episodes, _recorded(model, vec_env, setup)))

    lost, inferred = setup.record.lost, setup.record.inferred
    if not repeats and (is_given or not inferred):
        cause = "the model's env does not repeat an episode from its seed"
        lacks = f". Check that it does the work of {', '.join(lost)}" if lost else ""
        log.warning(
            "%s, so the run's env %s could not be compared with it%s", cause, setup.id, lacks
        )
        return setup
    cause = f"the run's env {setup.id} is not the model's: {difference}"
    cause += f". The cause may be {', '.join(lost or inferred)}" if lost or inferred else ""
    if is_given:
        raise CaffePGError(f"{cause}. Give env_kwargs and wrappers that make the model's env")
    return setup.without_env(cause)


@contextlib.contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """Keep the statistics and the logs of the model's env as they are, while the env is played."""
    vec_env = model.get_env()
    found = wrappers.vec_wrappers(vec_env)
    for env in getattr(vec_env.unwrapped, "envs", ()):
        found += wrappers.gym_wrappers(env)
    with contextlib.ExitStack() as stack:
        for wrapper in found:
            for kind in type(wrapper).__mro__:
                for name, value in _WHILE_PLAYING.get(kind.__name__, {}).items():
                    if name in vars(wrapper):
                        stack.callback(setattr, wrapper, name, getattr(wrapper, name))
                        setattr(wrapper, name, copy.copy(value))
        model._last_obs = None  # A later `learn` then resets the env, as it does after `set_env`.
        yield


def _seed_globally(seed: int) -> None:
    """Seed the generators that an env may use in place of its own."""
    np.random.seed(seed)
    random.seed(seed)


def _has_attr(vec_env: Any, name: str) -> bool:
    return vec_env.env_method("has_wrapper_attr", name, indices=0)[0]


def _recorded(model: Any, vec_env: Any, setup: EnvSetup) -> list[Episode]:
    episodes: list[Episode] = []
    steps_left = _STEPS
    while steps_left and len(episodes) < _EPISODES:
        episodes.append(_play_model(model, vec_env, setup, len(episodes), steps_left))
        steps_left -= len(episodes[-1].actions)
    return episodes


def _play_model(model: Any, vec_env: Any, setup: EnvSetup, seed: int, steps: int) -> Episode:
    """Let the model play an episode in the first env of `vec_env`. Any other envs play along."""
    own, transposed = normalizers.of_env(vec_env), envs.transposed_in(vec_env)
    is_complete = vec_env is model.get_env() and own.of_obs is setup.normalizers.of_obs

    def in_runs_form(batch: Any, row: int) -> Any:
        original = parts(own.of_obs.get_original_obs()) if own.of_obs else {}

        def part_of(key: Any, part: Any) -> Any:
            value = np.array((original[key] if key in own.statistics() else part)[row])
            return np.moveaxis(value, 0, -1) if key in transposed else value

        return by_key(part_of, batch)

    def for_model(batch: Any) -> Any:
        rows = [parts(setup.for_model(in_runs_form(batch, n))) for n in range(vec_env.num_envs)]
        return by_key(lambda key, _: np.stack([row[key] for row in rows]), batch)

    if _has_attr(vec_env, _GAME_IS_OVER):
        vec_env.env_method("set_wrapper_attr", _GAME_IS_OVER, True)
    _seed_globally(seed)
    vec_env.seed(seed)
    episode, batch, state = Episode(seed), vec_env.reset(), None
    obeys_masks, masks = net.is_maskable(model.policy) and _has_attr(vec_env, _MASKS), {}
    for _ in range(steps):
        episode.obs.append(in_runs_form(batch, 0))
        seen = batch if is_complete else for_model(batch)
        if obeys_masks:
            masks = {_MASKS: np.stack(vec_env.env_method(_MASKS))}
            episode.masks.append(np.ravel(masks[_MASKS][0]).astype(bool))
        actions, state = model.predict(seen, state, deterministic=True, **masks)
        episode.actions.append(actions[0].copy())
        batch, rewards, dones, infos = vec_env.step(actions)
        truncated = bool(dones[0] and infos[0].get("TimeLimit.truncated"))
        if episode.add_outcome(rewards[0], dones[0] and not truncated, truncated, infos[0]):
            break
    return episode


def _check_actions(policy: Policy, episode: Episode) -> None:
    """Raise an error unless the policy chooses each of the episode's actions."""
    width, state = policy.model.actions.mask_width, None
    unmasked = np.ones(width, bool) if width else None
    for step, (obs, theirs) in enumerate(zip(episode.obs, episode.actions)):
        mask, before = episode.masks[step] if episode.masks else unmasked, state
        ours, state = policy.step(obs, state, action_mask=mask)
        if not _is_same_action(policy, (obs, mask, before), ours, theirs):
            raise CaffePGError(
                f"in step {step} of the episode with the seed {episode.seed}, the model's action "
                f"is {theirs} and the imported policy's is {ours}, so nothing was written"
            )


def _is_same_action(policy: Policy, given: tuple[Any, Any, Any], ours: Any, theirs: Any) -> bool:
    """Return whether two actions differ only by rounding, which may also decide a tie.

    `given` has the observation, the mask and the recurrent state for which they were chosen.
    """
    obs, mask, state = given
    model, space = policy.model, policy.model.actions.space
    if isinstance(space, spaces.Box):
        width = space.high - space.low if model.actions.squash else 1
        return bool((np.abs(ours - theirs) <= 1e-3 * (width + np.abs(theirs))).all())
    if np.array_equal(ours, theirs):
        return True
    if model.outputs.critic == "q":
        inputs = model.normalized(encode(model, obs, to_act=False).raw_inputs)
        scores: Any = model.network.predict(("q",), inputs, 1)[0][0, [ours, theirs]]
    else:
        scores = [policy.log_prob(obs, action, mask, state=state) for action in (ours, theirs)]
    return bool(np.isclose(scores[0], scores[1], rtol=1e-5, atol=1e-5))


def _warn_of_masks(model: Any, policy: Policy, episode: Episode) -> None:
    """Warn if the model has learnt with action masks, and the run's env gives none."""
    is_offered = episode.offers_masks or bool(policy.model.observed_masks)
    if net.is_maskable(model.policy) and not (episode.masks or is_offered):
        log.warning("the env gives no action masks, so the run may take any action in it")


def _difference_of_env(setup: EnvSetup, episodes: list[Episode]) -> str | None:
    """Take the episodes' actions in the run's env, and describe the first thing that differs."""
    with contextlib.closing(setup.make()) as env:
        for theirs in episodes:
            _seed_globally(theirs.seed)
            ours, (obs, info) = Episode(theirs.seed), env.reset(seed=theirs.seed)
            for action in theirs.actions:
                ours.obs.append(copy.deepcopy(obs))
                if theirs.masks:
                    ours.masks.append(_mask_of(env, obs, info))
                obs, reward, terminated, truncated, info = env.step(action)
                if ours.add_outcome(reward, terminated, truncated, info):
                    break
            if difference := _difference(ours, theirs):
                return difference
            if env.has_wrapper_attr(_GAME_IS_OVER):
                env.set_wrapper_attr(_GAME_IS_OVER, True)
    return None


def _mask_of(env: Any, obs: Any, info: Any) -> np.ndarray:
    """Return the action mask that a run finds in its env. It is empty if there is none."""
    if env.has_wrapper_attr(_MASKS):
        mask = env.get_wrapper_attr(_MASKS)
        return np.ravel(mask() if callable(mask) else mask).astype(bool)
    return np.ravel(info.get("action_mask", parts(obs).get("action_mask", []))).astype(bool)


def _difference(ours: Episode, theirs: Episode) -> str | None:
    """Describe the first difference between two episodes, or return None if they are alike."""
    where = f"the episode with the seed {theirs.seed}"
    for step, (one, other) in enumerate(zip(map(parts, ours.obs), map(parts, theirs.obs))):
        for key in other:
            if not np.allclose(np.ravel(one[key]), np.ravel(other[key]), rtol=1e-5, atol=1e-6):
                return f"the observations differ in step {step} of {where}"
    if not all(map(np.array_equal, ours.masks, theirs.masks)):
        return f"the action masks differ in {where}"
    if (len(ours.obs), ours.end) != (len(theirs.obs), theirs.end):
        lengths = [f"{x.end} after {len(x.obs)} steps" for x in (ours, theirs)]
        return f"the lengths differ, since {where} {lengths[0]}, and the model's {lengths[1]}"
    if not np.isclose(ours.score, theirs.score, rtol=1e-4, atol=1e-4):
        return f"the score of {where} is {ours.score:.6g}, and the model's is {theirs.score:.6g}"
    return None
