import numpy as np
from numpy.testing import assert_array_equal

from caffepg.data.replay import Replay
from caffepg.training.assembly import in_memory
from tests import toys


def test_the_ring_keeps_the_latest_transitions_with_their_final_observations():
    replay = Replay(7)
    with in_memory("c51", toys.Toy(length=10), train_freq=4) as trainer:
        for _ in range(3):  # 0 to 9, and then 0 and 1 again
            replay.add(trainer.collector.collect()[0])
    batch = replay.sample(200, np.random.default_rng(0))
    obs = batch["obs"]["obs"][:, 0]
    assert set(obs) == {5, 6, 7, 8, 9, 0, 1}
    assert_array_equal(batch["next_obs"]["obs"][:, 0], obs + 1)
    assert_array_equal(batch["terminated"], obs == 9)
