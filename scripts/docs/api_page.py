"""Turns the docstrings of the public interface into the Markdown of docs/reference/api.md."""

from __future__ import annotations

import inspect
import operator
import re
from typing import Any, Iterator

import caffepg
from caffepg.agent.batch import Batch
from caffepg.agent.env_access import EnvAccess
from caffepg.agent.policy import Policy
from caffepg.data.replay import ReplayBuffer, Transitions
from caffepg.data.rollout import Rollout
from caffepg.training.api import Run
from caffepg.tuning.results import Study

_INTRODUCTION = """\
This page is the whole public interface, and everything else is private. A class without the prefix
`caffepg.` is one that you get from caffepg and do not import. Bad input raises `CaffePGError`, and
`help()` says when. A program that follows this manual keeps working in later releases, unless
`CHANGELOG.md` has an upgrade step."""
_SECTIONS: dict[str, list[Any]] = {
    "Training": ["train", "resume", "tune", "plot", "Callback", "CaffePGError", Run, Study],
    "Using a policy": ["load", "evaluate", "export", "from_sb3", Policy],
    "Writing an algorithm": [
        *("Agent", "Algorithm", "jit", "Atoms"),
        *(Rollout, Batch, ReplayBuffer, Transitions, EnvAccess),
    ],
    "Declaring options": ["option", *(x for x in caffepg.__all__ if x.endswith("Settings"))],
    "Networks": ["Network"],
    "Estimators": [f"estimators.{name}" for name in caffepg.estimators.__all__],
}
_REMARKS = {
    "Writing an algorithm": "The results of `agent.samples` and of a replay buffer have the same "
    "read-only `obs`, `actions`, `inputs`, `action_inputs` and `action_masks` as a rollout.",
    "Declaring options": "[The option tables](options.md) list the options of these classes. "
    '`caffepg.Schedule` is the type of a number or a linear schedule such as `"lin_1e-3"`.',
}
# These classes have further members without an underscore, which only caffepg itself may use.
_MEMBERS = {
    "Run": "metrics",
    "Study": "config",
    "Policy": "act step value q_values probs log_prob params set_params to_torch to_jax "
    "observation_space action_space",
    "Rollout": "obs actions next_obs ended inputs next_inputs action_inputs action_masks",
    "Batch": "rows log_probs values entropies backward outputs inputs part_log_probs mask",
    "ReplayBuffer": "add extend sample",
    "Transitions": "",
    "EnvAccess": "call get_attr set_attr",
    "Network": "forward backward step params set_params gradients clear_gradients copy "
    "polyak_update to_torch to_jax",
    "Settings": "check check_spaces steps_per_rollout suited_reward_normalization",
    "PolicyGradientSettings": "",
    "GroupSettings": "",
    "ReplaySettings": "explores_at_first",
    "OffPolicySettings": "count_gradient_steps",
    "ContinuousControlSettings": "",
    "MaxEntropySettings": "initial_alpha",
}


def _arguments(item: Any) -> str:
    """Return a signature without annotations, `self` and private arguments."""
    given = inspect.signature(item).parameters.values()
    shown = [x.replace(annotation=x.empty) for x in given if x.name != "self" and x.name[0] != "_"]
    return re.sub("<object .*?>", "...", str(inspect.Signature(shown)))


def _blocks(item: Any, left_out: tuple[str, ...]) -> Iterator[str]:
    """Yield the paragraphs of a docstring, with its sections as lists and as code."""
    for block in re.split(r"\n\n(?=\S)", inspect.getdoc(item) or ""):
        title, _, rest = block.partition(":\n")
        body = inspect.cleandoc(f"\n{rest}")
        if title in ("Raises", *left_out):
            continue
        if title in ("Args", "Attributes"):
            entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body))
            public = (entry.split(": ", 1) for entry in entries if "is not public" not in entry)
            yield from ["Attributes:"] * (title == "Attributes")
            yield "\n".join(f"- `{name}`: {text}" for name, text in public)
        elif title in ("Returns", "Yields"):
            yield f"{title}: {' '.join(body.split())}"
        elif title == "Example":
            yield f"```python\n{body}\n```"
        else:
            yield block


def _entry(name: str, item: Any, is_imported: bool) -> Iterator[str]:
    is_class = inspect.isclass(item)
    is_settings = name.endswith("Settings")
    is_called = is_imported and (not is_class or "Args:" in item.__doc__)
    yield f"### `{name}`"
    if is_called:
        yield f"`{item.__name__}{_arguments(item)}`"
    yield from _blocks(item, ("Attributes",) * is_settings + ("Args",) * (not is_called))
    if is_class:
        own = " ".join(x for x in vars(item) if x[0] != "_" and x.islower())
        for member in _MEMBERS.get(item.__name__, own).split():
            found = inspect.getattr_static(item, member)
            if inspect.isfunction(found):
                yield f"#### `{member}{_arguments(found)}`"
            elif hasattr(found, "__get__"):
                yield f"#### `{member}`"
            else:
                continue  # The class's own docstring describes a plain attribute.
            yield from _blocks(found, ())


def sections() -> Iterator[str]:
    """Yield the paragraphs of the page, after its title."""
    yield _INTRODUCTION
    for title, items in _SECTIONS.items():
        yield from filter(None, [f"## {title}", _REMARKS.get(title)])
        for item in items:
            if isinstance(item, str):
                yield from _entry(f"caffepg.{item}", operator.attrgetter(item)(caffepg), True)
            else:
                yield from _entry(item.__name__, item, False)
