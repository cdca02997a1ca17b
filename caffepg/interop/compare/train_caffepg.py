"""Runs one job of race.py in caffepg."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from typing import Any

import caffepg
from caffepg.interop.compare.recorder import Recorder


class RecordUpdates(caffepg.Callback):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_start(self, agent: caffepg.Agent) -> None:
        policy = agent.policy
        env = self._recorder.job["env"]
        self._recorder.evaluate = lambda episodes: caffepg.evaluate(policy, env, episodes).mean()

    def on_update(self, agent: caffepg.Agent, metrics: dict[str, float]) -> bool:
        self._recorder.add_update(agent.steps, metrics.get("rollout/ep_rew_mean"))
        return not self._recorder.ends_early()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads, help="as `race.run` writes it, in JSON")
    job: dict[str, Any] = parser.parse_args().job
    recorder = Recorder(job)
    with tempfile.TemporaryDirectory() as folder:
        options = {"out": folder, "preset": False, "threads": 1, **job["options"]}
        caffepg.train(job["algorithm"], job["env"], callback=RecordUpdates(recorder), **options)
    if os.environ.get("PMI_RANK", "0") == "0":
        recorder.print_result()


if __name__ == "__main__":
    main()
