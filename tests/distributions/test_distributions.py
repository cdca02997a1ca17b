"""von Mises, state-dependent noise, bits from one logit, and an added log_std."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import caffepg
from tests import toys
from tests.helpers import INPUT, UNSCALED, dense, layer, randomize, refused, same_weights, written

OBS = np.zeros(1, np.float32)


def with_mean_and_log_std(space, mean, log_std, **options):
    with caffepg.Agent(toys.Seam(action_space=space), outputs=("policy",), **options) as agent:
        agent.policy.set_params({"mean.1": [mean], "log_std.0": [log_std]})
    return agent.policy


@pytest.mark.parametrize("concentration", [1e-3, 0.5, 14, 15, 700, 1e5])
def test_von_mises_has_scipys_density_entropy_and_their_slopes(concentration):
    angles = np.float32(3 + np.array([-0.3, 0.1, 1]) / max(np.sqrt(concentration), 1))
    log_std, obs = np.float32(-np.log(concentration) / 2), np.zeros((3, 1))

    def theirs(mean, log_std):
        frozen = stats.vonmises(np.exp(-2 * float(log_std)), loc=mean)
        return frozen.logpdf(angles.astype(float)), frozen.entropy()

    def loss(mean, log_std):
        log_probs, entropy = theirs(mean, log_std)
        return -log_probs.mean() - entropy

    with caffepg.Agent(toys.Seam, outputs=("policy",), distribution="von_mises") as agent:
        agent.policy.set_params({"mean.1": [3], "log_std.0": [log_std]})
        (batch,) = agent.batches(agent.samples(obs, angles[:, None]))
        batch.backward(np.ones(3), ent_coef=1.0)
        found = agent.gradients()
    assert np.allclose(batch.log_probs, theirs(3, log_std)[0], atol=1e-5)
    assert np.allclose(batch.entropies, theirs(3, log_std)[1], atol=1e-5)
    e, log_std = 1e-3, float(log_std)
    slopes = (
        loss(3 + e, log_std) - loss(3 - e, log_std),
        loss(3, log_std + e) - loss(3, log_std - e),
    )
    ours = found["mean.1"][0], found["log_std.0"][0]
    assert np.allclose(ours, np.divide(slopes, 2 * e), rtol=1e-3, atol=1e-5)


def test_von_mises_samples_follow_it_and_wrap_into_the_box():
    policy = with_mean_and_log_std(spaces.Box(0, 2 * np.pi), -0.2, -0.5, distribution="von_mises")
    samples = policy.act(np.zeros((4000, 1)), deterministic=False)[:, 0]
    assert samples.min() >= 0 and (samples > 6).any() and (samples < 0.3).any()
    offsets = np.angle(np.exp(1j * (samples + 0.2)))
    assert stats.kstest(offsets, stats.vonmises(np.e).cdf).pvalue > 0.01
    assert policy.act(OBS) == pytest.approx(2 * np.pi - 0.2)


@pytest.mark.parametrize("mean, action", [(0.5, 0.5), (2, 1), (4, -1), (6.5, 6.5 - 2 * np.pi)])
def test_an_angle_outside_a_narrow_box_goes_to_the_nearer_end(mean, action):
    policy = with_mean_and_log_std(spaces.Box(-1, 1), mean, 0, distribution="von_mises")
    assert policy.act(OBS) == pytest.approx(action, abs=1e-6)


def test_von_mises_learns_a_target_on_the_seam(train):
    run = train("ppo", toys.Seam, distribution="von_mises", steps=6000, learning_rate=3e-3)
    assert np.cos(run.policy.act(OBS)[0] - np.pi) > 0.99
    samples = run.policy.act(np.zeros((500, 1)), deterministic=False)
    assert min((samples > 2).mean(), (samples < -2).mean()) > 0.2  # from both sides
    assert run.metrics[-1]["train/concentration"] > 1.5


def test_a_scheduled_concentration_is_not_learnt_and_resumes(train):
    options = {"distribution": "von_mises", "concentration": [2, 10], "steps": 256, "ent_coef": 1}
    whole = train("ppo", "tests.toys:Seam-v0", **options)
    assert [row["train/concentration"] for row in whole.metrics] == pytest.approx([2, 4, 6, 8])
    part = train("ppo", "tests.toys:Seam-v0", callback=lambda _: False, **options)
    assert same_weights(caffepg.resume(part.path).policy, whole.policy)


@pytest.mark.parametrize("hold, runs", [(-1, [12]), (5, [5, 5, 2]), (1, [1] * 12)])
def test_sde_holds_each_slots_noise(hold, runs):
    def env():
        return toys.Toy(action_space=spaces.Box(-9, 9), observe=lambda: np.ones(1))

    with caffepg.Agent(env, n_envs=3, use_sde=True, sde_sample_freq=hold) as agent:
        actions = np.hstack([agent.collect(12).actions.reshape(3, 12) for _ in range(2)])
    for slot in actions:
        assert np.diff(np.flatnonzero(np.diff(slot, prepend=99, append=99))).tolist() == 2 * runs
    assert len(set(actions[:, 0])) == 3


def test_sde_samples_have_the_density_that_it_reports():
    with caffepg.Agent(
        toys.Seam(action_space=spaces.Box(-99, 99)), distribution="sde", **UNSCALED
    ) as agent:
        randomize(agent.policy)
    policy = agent.policy
    mean = policy.act(OBS)
    std = np.exp(-policy.log_prob(OBS, mean)) / np.sqrt(2 * np.pi)
    samples = policy.act(np.zeros((4000, 1)), deterministic=False)[:, 0]
    assert stats.kstest(samples, stats.norm(mean[0], std).cdf).pvalue > 0.01


def test_a_net_with_only_a_mean_gets_a_log_std_that_learns(train):
    net = written(INPUT + dense("fc", "obs") + dense("mean", "fc") + dense("value", "fc"))
    run = train("ppo", toys.Aim, net=net, log_std_init=-1)
    (log_std,) = caffepg.load(run.path).params()["log_std/log_std.0"]
    assert log_std != -1 and log_std == pytest.approx(-1, abs=0.01)


@pytest.mark.parametrize("end", ["", "in place", "apart"])
def test_a_bit_is_the_sigmoid_of_one_logit(end):
    text = INPUT + dense("bit" if end == "apart" else "logits", "obs", 1)
    text += layer("chance", "Sigmoid", "bit" if end == "apart" else "logits", "logits") * bool(end)
    options = {"outputs": ("policy",), "net": written(text), "distribution": "bernoulli"}
    with caffepg.Agent(toys.Sign, **options) as agent:
        agent.policy.set_params({name: 0 * w + 0.7 for name, w in agent.policy.params().items()})
    chance = 1 / (1 + np.exp(-0.7))
    assert agent.policy.probs(OBS) == pytest.approx([1 - chance, chance])
    samples = agent.policy.act(np.zeros((4000, 1)), deterministic=False)
    assert samples.mean() == pytest.approx(chance, abs=0.03)
    assert agent.policy.act(OBS) == 1 and agent.policy.act(OBS, action_mask=[1, 0]) == 0


@pytest.mark.parametrize(
    "env, options, words",
    [
        (toys.Seam, {"distribution": "vonmises"}, "did you mean 'von_mises'"),
        (toys.Sign, {"distribution": "von_mises"}, "does not suit Discrete"),
        (toys.Sign, {"use_sde": True}, "use_sde needs a Box"),
        (toys.Masked, {"distribution": "bernoulli"}, "two choices"),
        (toys.Parts, {"distribution": {"aims": "sde"}}, "did you mean 'aim'"),
        (toys.Seam, {"concentration": 2}, "concentration needs"),
        (toys.Seam, {"distribution": "von_mises", "concentration": [1, 2, 3]}, "first and a last"),
        (toys.Seam, {"distribution": "von_mises", "squash": True}, "squash cannot be used"),
        (lambda: toys.Seam(action_space=spaces.Box(0, 360)), {"distribution": "von_mises"}, "radi"),
    ],
)
def test_what_is_refused(train, env, options, words):
    with refused(words):
        train("ppo", env, **options)
