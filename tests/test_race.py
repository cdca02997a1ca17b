"""Tests how scripts/compare.py and the benchmarks time a run, and what they refuse."""

import peer_options
import pytest
import race


def test_the_steady_speed_leaves_out_the_steps_before_learning():
    options = {"steps": 700, "learning_starts": 300}
    result = race.run("caffepg", "dqn", "CartPole-v1", options)
    seconds = dict(zip(result["steps"], result["seconds"]))
    assert result["first"] == seconds[400]
    assert result["steady"] == pytest.approx(200 / (seconds[700] - seconds[500]))


@pytest.mark.parametrize(
    "algorithm, options",
    [
        ("dqn", {"double_q": True}),
        ("trpo", {"max_grad_norm": 1}),
        ("sac", {"target_update_interval": 2}),
        ("td3", {"train_freq": "episode", "n_envs": 2}),
    ],
)
def test_a_comparison_refuses_what_the_peer_cannot_match(algorithm, options):
    with pytest.raises(SystemExit, match=next(iter(options))):
        peer_options.for_peers(algorithm, options)
