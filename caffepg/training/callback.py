"""The base class of callbacks, which watch a run and may act on it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from caffepg.agent.agent import Agent


class Callback:
    """The base class of a callback. Override the methods that you need.

    A callback gets the run's agent, so it can change the envs through `agent.envs`, read
    `agent.policy`, or save a snapshot with `agent.save`. A callback that keeps anything between
    calls also implements `state` and `restore`, so that its runs resume exactly. Under MPI every
    rank has its own callbacks.

    Example:
        class Curriculum(caffepg.Callback):
            def on_update(self, agent, metrics):
                agent.envs.set_attr("difficulty", agent.steps / 100_000)

        caffepg.train("ppo", "MyEnv-v0", callback=Curriculum())
    """

    def on_start(self, agent: Agent) -> bool | None:
        """Act before the first update. A resumed run calls this method too, after `restore`.

        Args:
            agent: The run's agent.

        Returns:
            False to stop the run.
        """
        return None

    def on_update(self, agent: Agent, metrics: dict[str, float]) -> bool | None:
        """Act after each update that has a row of metrics.

        Args:
            agent: The run's agent.
            metrics: The row. Any numbers that are added to it are recorded too.

        Returns:
            False to stop the run, which then saves a checkpoint.
        """
        return None

    def on_evaluation(self, agent: Agent, metrics: dict[str, float]) -> bool | None:
        """Act after each evaluation of the option `eval_freq`, before `on_update`.

        Args:
            agent: The run's agent.
            metrics: The same row as `on_update` gets, in which the scores start with "eval/".

        Returns:
            False to stop the run, which then saves a checkpoint.
        """
        return None

    def on_end(self, agent: Agent) -> None:
        """Act after the last checkpoint, when the run has finished or has been stopped.

        Args:
            agent: The run's agent, whose envs are still open.
        """

    def state(self) -> Any:
        """Report everything that the callback keeps between calls, for a checkpoint.

        Returns:
            The same kinds of values as `Algorithm.state` may return.
        """
        return {}

    def restore(self, state: Any) -> None:
        """Restore the callback's state when a run resumes.

        Args:
            state: The value that `state` returned for the checkpoint.
        """
