"""Implements `caffepg check-env`, which tries an env and says what would make it hard to learn."""

from __future__ import annotations

import contextlib
import re
import time
import warnings
from typing import Any, Iterator, Mapping

from gymnasium.utils import env_checker

from caffepg import comm
from caffepg.agent import build, env_advice, scaling
from caffepg.agent.agent import Agent
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import AgentSettings
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, collected_warnings
from caffepg.report import formatting

_SECONDS = 10  # A slow env plays fewer steps.
_STEPS_IN_ROLLOUT = 10
# These warnings of Gymnasium's are about bounds and shapes, on which even CartPole gets some. The
# default scaling covers the cases among them that matter for learning.
_HARMLESS = re.compile(r"A Box \w+ space|For Box action spaces|unconventional shape|having a spec")


def check_env(env: str, given: Mapping[str, Any]) -> int:
    """Print an env's spaces, its speed and any warnings, and return the exit status."""
    arguments = {"steps": env_advice.STEPS, "n_envs": 1, **given}
    sources = OptionSources(AgentSettings, arguments, EnvSource(env))
    source = sources.env.with_options(vars(sources.resolve()))
    with contextlib.closing(source.make()) as made:
        print(f"observes {formatting.short(made.observation_space)}")
        print(f"acts in  {formatting.short(made.action_space)}")
        found = list(_of_gymnasium(made.unwrapped))
    with collected_warnings() as ours:
        try:
            _play(sources)
        except CaffePGError as error:
            found.append(f"training would refuse this env: {error}")
    for text in dict.fromkeys([*found, *ours]):
        print(f"warning: {text}")
    if not (found or ours):
        print("found no problem")
    return int(bool(found or ours))


def _of_gymnasium(env: Any) -> Iterator[str]:
    """Yield what Gymnasium's own checker finds."""
    failures = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            env_checker.check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # The checker asserts, and a user's env can raise anything.
            failures.append(f"{type(error).__name__}: {error}")
    colored = [str(warning.message) for warning in caught if "WARN: " in str(warning.message)]
    texts = [re.sub(r"\x1b\[\d+m|WARN: ", "", text) for text in colored]
    for text in [*(text for text in texts if not _HARMLESS.search(text)), *failures]:
        yield f"Gymnasium's checker says: {text}"


def _play(sources: OptionSources[AgentSettings]) -> None:
    """Play with an untrained policy, which acts at random, and log the advice on what it sees."""
    with contextlib.ExitStack() as stack:
        setup = build.set_up(sources, comm.Comm(), stack)
        settings = setup.settings
        vec_env = setup.vec_env
        agent = Agent.for_run(setup, outputs=("policy",))
        if choices := scaling.described(agent.chosen):
            print(f"training {choices}")
        agent.start_advice()
        step = vec_env.step
        seconds = 0.0

        def timed_step(*arguments: Any) -> Any:
            nonlocal seconds
            began = time.perf_counter()
            result = step(*arguments)
            seconds += time.perf_counter() - began
            return result

        vec_env.step = timed_step  # type: ignore[method-assign, assignment]
        while agent.steps < settings.steps and (seconds < _SECONDS or not agent.steps):
            agent.collect(
                min(_STEPS_IN_ROLLOUT if agent.steps else 1, settings.steps - agent.steps)
            )
        agent.finish_advice()
    speed = agent.steps / seconds
    print(f"played   {agent.steps:,} random steps, in which {agent.episodes:,} episodes ended")
    print(f"speed    {speed:,.{0 if speed >= 100 else 2}f} steps/s, without resets")
