"""PPO with random network distillation (Burda et al., 2018), which rewards rare observations.

    caffepg train examples.rnd_ppo:RNDPPO MountainCar-v0 --steps 200000

A predictor learns to match a fixed random network on the observations that the agent reaches. Its
error is large where the agent has seldom been, and is added to the reward.
"""

from dataclasses import dataclass
from typing import Any, Dict

import numpy as np

import caffepg
from caffepg.estimators import ppo_weights


class RNDPPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.Settings):
        n_steps: int = 128
        n_epochs: int = 4
        bonus_coef: float = caffepg.option(0.5, "The mean bonus for each step.", at_least=0)
        batch_size: int = 64
        normalize_obs: bool = True
        normalize_reward: bool = True

    def begin(self, agent: caffepg.Agent) -> None:
        # Each call draws other weights. The shipped net "value" gets 16 outputs in place of one.
        options: Dict[str, Any] = {"outputs": ["value"], "shapes": {"value": (16,)}}
        self.target = agent.network("value", batch_size=64, **options)
        self.predictor = agent.network("value", batch_size=64, **options)

    def update(self, agent: caffepg.Agent) -> Dict[str, float]:
        s = self.settings
        rollout = agent.collect(s.n_steps)
        reached = rollout.next_inputs
        features = self.target.forward(reached)["value"]
        novelty = ((self.predictor.forward(reached)["value"] - features) ** 2).mean(axis=1)
        mean_novelty = agent.mean(novelty)
        rollout.rewards += s.bonus_coef * novelty / (mean_novelty + 1e-8)
        old_log_probs = agent.log_probs(rollout)
        advantages, targets = agent.advantages(rollout)

        for _ in range(s.n_epochs):
            for batch in agent.batches(rollout):
                ratio = np.exp(batch.log_probs - old_log_probs[batch.rows])
                advantage = agent.standardized(advantages[batch.rows])
                batch.backward(ppo_weights(ratio, advantage, clip_range=0.2), targets[batch.rows])
                agent.step()

                inputs = {name: array[batch.rows] for name, array in reached.items()}
                errors = self.predictor.forward(inputs)["value"] - features[batch.rows]
                self.predictor.backward({"value": 2 * errors / max(errors.size, 1)})
                self.predictor.step()
        return {"train/novelty": mean_novelty}

    def state(self) -> Dict[str, caffepg.Network]:
        return {"target": self.target, "predictor": self.predictor}

    def restore(self, state: Dict[str, caffepg.Network]) -> None:
        self.target, self.predictor = state["target"], state["predictor"]
