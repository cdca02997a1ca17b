"""Evaluates a run's policy during training, and keeps the best model."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Any, Callable, Mapping

from caffepg.agent import evaluation
from caffepg.agent.agent import Agent
from caffepg.agent.evaluation import EvalResult, EvalSettings
from caffepg.config.settings import Settings
from caffepg.envs.make import is_same_id
from caffepg.envs.source import EnvSource
from caffepg.envs.vec_env import SerialVecEnv, VecEnv
from caffepg.errors import CaffePGError, log, unknown
from caffepg.estimators.diagnostics import mean

_FIRST_SEED = 10**6  # The seeds of an evaluation start this far above the run's seed.
MEAN_RETURN = "mean_reward"


def check_settings(settings: Settings, env: EnvSource, eval_env: Any) -> None:
    """Refuse settings for evaluation that would fail during training, or have no effect."""
    known = [MEAN_RETURN, "success_rate", *settings.info_keys]
    if _metric_and_sign(settings)[0] not in known:
        cause = unknown("evaluation metric", settings.best_by, known)
        raise CaffePGError(f"best_by: {cause}. info_keys makes a metric of a number in `info`")
    if not settings.evaluates_every():
        if settings.best_by != MEAN_RETURN:
            raise CaffePGError(
                "best_by compares the evaluations during training, so set eval_freq too"
            )
    elif not settings.n_eval_episodes:
        raise CaffePGError("eval_freq and target_score need n_eval_episodes above 0")
    elif env.is_object and eval_env is None:
        raise CaffePGError(
            "evaluation makes envs of its own, so it needs an env id or a function, or eval_env"
        )


def _metric_and_sign(settings: Settings) -> tuple[str, int]:
    name = settings.best_by.lstrip("-")
    name = name[len("eval/") :] if name.startswith("eval/") else name
    return name, -1 if settings.best_by.startswith("-") else 1


class Evaluator:
    """The envs for a run's evaluations, and the best model that those have found.

    The envs are made on first use, in the run's number of workers. If the env does not allow
    another instance, the evaluation borrows the training envs, whose episodes are then replayed.

    Args:
        agent: The run's agent.
        settings: The run's settings.
        env: The env that the run trains on.
        eval_env: The env to evaluate on, if that is another.

    Attributes:
        source: The env to evaluate on, with its arguments and wrappers.
        has_new_env: Whether a resumed run is scored on another env than before.
        time_limit: That of the envs, once they have been made.
        best_score: The highest mean return of any evaluation.
        best_files: The files of the model that is best by the option `best_by`.
    """

    def __init__(self, agent: Agent, settings: Settings, env: EnvSource, eval_env: Any) -> None:
        self._agent = agent
        self._settings = settings
        self.source = env.for_evaluation(
            env.env if eval_env is None else eval_env, settings.eval_env_kwargs
        )
        self.is_another = eval_env is not None or bool(settings.eval_env_kwargs)
        self._stack = contextlib.ExitStack()
        self._vec_env: VecEnv | None = None
        self._borrows = False
        self.has_new_env = False
        self.time_limit: int | None = None
        self.best_score: float | None = None
        self.best_files: dict[str, bytes] = {}
        self._best_rank: list[float] | None = None
        self._best_step: int | None = None

    def eval_settings(self) -> EvalSettings:
        """Return the settings of an evaluation. Its seeds are fixed, so scores are comparable."""
        settings = self._settings
        return EvalSettings(
            episodes=settings.n_eval_episodes,
            seed=settings.seed + _FIRST_SEED,
            info_keys=settings.info_keys,
            workers=0 if self.source.is_object else settings.workers,
        )

    def open(self) -> None:
        """Make the envs to evaluate on, unless they are open or the training envs are borrowed."""
        if not (self._vec_env or self._borrows):
            try:
                made = evaluation.make_envs(self.source, self.eval_settings(), self._stack)
            except Exception as error:  # A user's env can raise anything.
                if self.is_another:
                    raise
                self._borrow(
                    f"another env cannot be made ({(str(error) or repr(error)).splitlines()[-1]})"
                )
            else:
                evaluation.check_fits(self._agent.policy, made, "the env for evaluation")
                self._vec_env = made
                self.time_limit = made.time_limit
                if _cores(made) & _cores(self._agent.vec_env):
                    self._borrow("its env is one of them")

    def _borrow(self, cause: str) -> None:
        self._borrows = True
        log.warning(
            "evaluation uses the training envs, because %s. Their unfinished episodes are replayed "
            "after each evaluation",
            cause,
        )

    def close(self) -> None:
        self._vec_env = None
        self._stack.close()

    def play(self, watch: Callable[[], None] | None = None) -> EvalResult:
        """Play the episodes of one evaluation, and call `watch` in each step."""
        self.open()
        vec_env = self._agent.lend_envs() if self._borrows or not self._vec_env else self._vec_env
        return evaluation.play(self._agent.model, vec_env, self.eval_settings(), watch)

    def final_evaluation(self) -> dict[str, Any]:
        """Evaluate as `caffepg eval` does by default, once all other envs are closed."""
        settings = dataclasses.replace(self.eval_settings(), seed=0)
        returns, metrics = evaluation.run_evaluation(self._agent.policy, self.source, settings)
        return {
            "steps": self._agent.steps,
            "env": self.source.id,
            "mean": returns.mean().item(),
            "std": returns.std().item(),
            "returns": returns.tolist(),
            "metrics": metrics,
        }

    def record(self, result: EvalResult) -> tuple[dict[str, float], bool]:
        """Keep the model if it is the best so far. Return the metrics, and whether it is."""
        score = mean(result.returns)
        metrics = {MEAN_RETURN: score, **result.metrics}
        self.best_score = score if self.best_score is None else max(self.best_score, score)
        name, sign = _metric_and_sign(self._settings)
        if name not in metrics:
            log.warning("an evaluation has no %s, so its mean return has to choose the best", name)
        rank = [sign * metrics[name] if name in metrics else -math.inf, score]  # It breaks ties.
        is_best = self._best_rank is None or rank > self._best_rank
        if is_best:
            self._best_rank = rank
            self._best_step = self._agent.steps
            self.best_files = self._agent.model.to_files()
        return {f"eval/{name}": value for name, value in metrics.items()}, is_best

    def state(self) -> dict[str, Any]:
        return {
            "best_score": self.best_score,
            "best_rank": self._best_rank,
            "best_step": self._best_step,
            "scored_on": self.source.id,
        }

    def restore(self, state: Mapping[str, Any], best_files: dict[str, bytes]) -> None:
        """Take back the best model. On another env, the next evaluation replaces it."""
        self.best_files = best_files
        self._best_step = state["best_step"]
        ids = (state["scored_on"], self.source.id)
        self.has_new_env = None not in ids and not is_same_id(*ids)
        if not self.has_new_env:
            self.best_score = state["best_score"]
            self._best_rank = state["best_rank"]


def _cores(vec_env: VecEnv) -> set[int]:
    """Return the identities of the unwrapped envs that a VecEnv has in this process."""
    return (
        {id(env.unwrapped) for env in vec_env.envs} if isinstance(vec_env, SerialVecEnv) else set()
    )
