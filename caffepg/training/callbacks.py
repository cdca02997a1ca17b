"""Makes a run's callbacks from what the user has given, and calls them."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, Callable, Collection, Sequence

import numpy as np

from caffepg import algorithms
from caffepg.errors import CaffePGError, log
from caffepg.runs.metrics import problem_with
from caffepg.training.callback import Callback

if TYPE_CHECKING:
    from caffepg.agent.agent import Agent


class _Function(Callback):
    def __init__(self, function: Callable[[dict[str, float]], Any]) -> None:
        self._function = function

    def on_update(self, agent: Agent, metrics: dict[str, float]) -> Any:
        return self._function(metrics)


def is_function(callback: Callback) -> bool:
    return isinstance(callback, _Function)


def split(given: Any) -> tuple[list[str], list[Callback]]:
    """Divide the argument `callback` into the names module:Class, and callbacks that exist."""
    items = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
    names = [item for item in items if isinstance(item, str)]
    return names, [_made(item) for item in items if not isinstance(item, str)]


def _made(item: Any) -> Callback:
    if isinstance(item, type) and issubclass(item, Callback):
        try:
            inspect.signature(item).bind()
        except TypeError as error:
            cause = f"the callback {item.__name__} is made without arguments, and is {error}"
            raise CaffePGError(cause) from None
        item = item()
    if not isinstance(item, Callback):
        if not callable(item) or isinstance(item, type):
            raise CaffePGError(
                "callback must be a function, a caffepg.Callback or a list of those, not "
                f"{item!r:.80}"
            )
        return _Function(item)
    kind = type(item)
    if kind.state is not Callback.state and kind.restore is Callback.restore:
        raise CaffePGError(f"{kind.__name__} has a state but no restore, so a resume would lose it")
    for name in vars(kind):
        if name.startswith("on_") and name not in vars(Callback):
            hooks = ", ".join(hook for hook in vars(Callback) if hook.startswith("on_"))
            log.warning("%s.%s is never called; a callback has %s", kind.__name__, name, hooks)
    return item


def _named(name: str) -> Callback:
    if ":" not in name:
        raise CaffePGError(
            f"callback must be a function, or be named as module:Class, not {name!r}"
        )
    return _made(algorithms.imported(name))


class Callbacks:
    """All callbacks of a run. `on_start` and `on_update` return whether the run may go on.

    Args:
        agent: The run's agent.
        names: The option `callbacks`. A class of which `objects` has an instance is left out.
        objects: The callbacks that the program has made itself.
    """

    def __init__(self, agent: Agent, names: Sequence[str], objects: Sequence[Callback]) -> None:
        given = {type(callback) for callback in objects} - {_Function}
        named = [callback for callback in map(_named, names) if type(callback) not in given]
        self._agent, self._callbacks = agent, [*named, *objects]
        self._warned_keys: set[Any] = set()

    def on_start(self) -> bool:
        return _may_go_on([callback.on_start(self._agent) for callback in self._callbacks])

    def on_update(self, metrics: dict[str, float]) -> bool:
        """Call `on_evaluation` and `on_update`, and put any numbers they add into `metrics`."""
        if not self._callbacks:
            return True
        shown, answers = dict(metrics), []
        if "eval/mean_reward" in metrics:
            answers += [callback.on_evaluation(self._agent, shown) for callback in self._callbacks]
        answers += [callback.on_update(self._agent, shown) for callback in self._callbacks]
        for name in [name for name in shown if name not in metrics]:
            cause = problem_with(name, shown[name])
            if not cause:
                metrics[name] = float(shown[name])
            elif name not in self._warned_keys:
                self._warned_keys.add(name)
                log.warning("a key that a callback has added is not written: %s", cause)
        return _may_go_on(answers)

    def on_end(self) -> None:
        for callback in self._callbacks:
            callback.on_end(self._agent)

    def state(self) -> list[tuple[str, Any]]:
        """Return the class name and the state of each callback that has a state."""
        stateful = [x for x in self._callbacks if type(x).state is not Callback.state]
        return [(type(callback).__name__, callback.state()) for callback in stateful]

    def restore(self, states: Sequence[tuple[str, Any]], without: Collection[str]) -> None:
        """Give each saved state to the first callback of its class that has not had one."""
        waiting = list(self._callbacks)
        for name, state in states:
            index = next((i for i, x in enumerate(waiting) if type(x).__name__ == name), None)
            if index is not None:
                waiting.pop(index).restore(state)
            elif not any(name == given.rpartition(":")[2] for given in without):
                raise CaffePGError(
                    f"the run has the state of the callback {name}, so give that callback again, "
                    "with callback= or --callback. To go on without it and lose its state, pass "
                    f"without=[{name!r}] or --without {name}"
                )


def _may_go_on(answers: list[Any]) -> bool:
    return not any(answer is False or answer is np.False_ for answer in answers)
