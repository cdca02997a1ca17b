"""PPO with an auxiliary loss: the policy's trunk also learns to predict the next observation.

    caffepg train examples.aux_ppo:AuxiliaryPPO CartPole-v1 --steps 30000

The loss is aux_coef · ‖prediction − next observation‖². Numpy computes its gradient at the net's
output `next_obs`, and Caffe backpropagates that together with PPO's own.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Dict

import numpy as np

import caffepg
from caffepg.estimators import ppo_weights


class AuxiliaryPPO(caffepg.Algorithm):
    @dataclass
    class Settings(caffepg.Settings):
        n_steps: int = 128
        n_epochs: int = 10
        aux_coef: float = caffepg.option(1.0, "The factor of the prediction loss.", at_least=0)
        net: str = str(Path(__file__).resolve().with_name("next_obs.prototxt"))
        batch_size: int = 64
        learning_rate: caffepg.Schedule = 1e-3
        max_grad_norm: float = 0.5
        normalize_reward: bool = True

    outputs = ("policy", "value", "next_obs")

    def update(self, agent: caffepg.Agent) -> Dict[str, float]:
        s = self.settings
        rollout = agent.collect(s.n_steps)
        old_log_probs = agent.log_probs(rollout)
        advantages, targets = agent.advantages(rollout)
        next_obs = rollout.next_inputs["obs"]

        for _ in range(s.n_epochs):
            for batch in agent.batches(rollout):
                ratio = np.exp(batch.log_probs - old_log_probs[batch.rows])
                advantage = agent.standardized(advantages[batch.rows])
                weights = ppo_weights(ratio, advantage, clip_range=0.2)
                errors = batch.outputs["next_obs"] - next_obs[batch.rows]
                grads = {"next_obs": 2 * s.aux_coef * errors}
                batch.backward(weights, targets[batch.rows], grads=grads)
                agent.step()

        errors = agent.forward(rollout)["next_obs"] - next_obs
        return {"train/prediction_loss": agent.mean((errors**2).sum(axis=1))}
