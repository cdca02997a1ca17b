"""What a recording could freeze by mistake: the result is always that of the plain function."""

import collections
import gc
import inspect
import pickle
import random
import threading
import types
import weakref

import cloudpickle
import numpy as np
import pytest

import caffepg
from caffepg.recording import decorator
from tests.helpers import caches_of, is_replayed, refused, same_bits

pytestmark = pytest.mark.binding  # The analysis of a function reads each Python's own bytecode.
GLOBAL_RNG = np.random.default_rng(0)
GLOBAL_LIST = []
CONSTANT = np.arange(4.0)


def data(seed, size=4):
    return np.random.default_rng(seed).normal(size=size)


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def assert_same_calls(function, calls):
    recorded = caffepg.jit(function)
    for arguments in calls:
        assert same_bits(recorded(*arguments), function(*arguments))
    return recorded


def test_arrays_and_floats_are_inputs_and_the_body_stops_running(caplog):
    @caffepg.jit
    def scaled(parts, *, by):
        GLOBAL_LIST.append(None)
        return {"sum": (parts["a"] + parts["b"][0]) * by + CONSTANT, "rest": 1 - by}

    GLOBAL_LIST.clear()
    for seed in range(20):
        a, b, by = data(seed), data(seed + 50), seed / 7
        expected = {"sum": (a + b) * by + CONSTANT, "rest": 1 - by}
        assert same_bits(scaled({"a": a, "b": [b]}, by=by), expected)
    assert len(GLOBAL_LIST) == 3 and not notices(caplog)


def test_another_shape_dtype_layout_or_plain_value_gets_its_own_recording():
    def function(x, n, flag, word):
        return (x * n if flag else x - n).sum(axis=0), word

    table = np.ones((9, 9))
    kinds = [
        (lambda i: data(i), 2, True, "a"),
        (lambda i: data(i, 5), 2, True, "a"),
        (lambda i: data(i).astype(np.float32), 2, True, "a"),
        (lambda i: data(i), 3, True, "a"),
        (lambda i: data(i), 2, 1, "a"),
        (lambda i: data(i), 2, False, "a"),
        (lambda i: data(i), 2, True, "b"),
        (lambda i: table * data(i, (9, 9)), 2, True, "a"),
        (lambda i: (table * data(i, (9, 9))).T, 2, True, "a"),
    ]
    calls = [(make(seed), *rest) for seed in range(14) for make, *rest in kinds]
    assert len(caches_of(assert_same_calls(function, calls))[0].replays) == len(kinds)


def test_the_cache_is_bounded_and_endless_change_gets_one_notice(caplog):
    calls = [(data(0), n) for n in range(40) for _ in range(150)]
    recorded = assert_same_calls(lambda x, n: x * n, calls)
    assert len(caches_of(recorded)[0].replays) == 16
    assert len(notices(caplog)) == 1 and "keeps meeting new" in notices(caplog)[0]


class Base:
    shift = 1.0

    def shifted(self, x):
        return x + self.shift


class Model(Base):
    def __init__(self):
        self.gain = 2.0
        self.settings = types.SimpleNamespace(gamma=0.5, steps=[1, 2], mode={"sign": 1})
        self._hidden = 0.0
        self.unused = 0

    @property
    def hidden(self):
        return self._hidden

    def shifted(self, x):
        return super().shifted(x) * self.settings.mode["sign"]

    def plain(self, x):
        return helper(self, self.shifted(x)) * self.gain * self.hidden + sum(self.settings.steps)

    recorded = caffepg.jit(plain)


def helper(model, x):
    return x * model.settings.gamma


@pytest.mark.parametrize(
    "change",
    [
        "model.gain = 3.0",
        "model.gain = 2",
        "model._hidden = -0.0",
        "model.shift = 5.0",
        "model.settings.gamma = 0.9",
        "model.settings.steps.append(4)",
        "model.settings.steps[0] = 7",
        "model.settings.mode['sign'] = -1",
        "model.settings = types.SimpleNamespace(gamma=0.1, steps=[], mode={'sign': 2})",
    ],
)
def test_a_changed_attribute_records_again(change, caplog):
    model = Model()
    model._hidden = 0.0 if "-0.0" in change else 1.5
    model.settings.steps[:] = [] if "-0.0" in change else [1, 2]
    for seed in range(12):
        model.unused += 1
        if seed == 6:
            exec(change)
        assert same_bits(model.recorded(data(seed)), model.plain(data(seed)))
    assert len(Model.recorded.recordings.by_owner[id(model)].replays) == 2
    assert not notices(caplog)


def test_a_changed_number_in_a_closure_records_again(caplog):
    def inner(x):
        return x + shift

    function = caffepg.jit(lambda x: inner(x) * gain)
    for seed in range(18):
        gain, shift = 1.0 + (seed >= 6), seed >= 12
        assert same_bits(function(data(seed)), (data(seed) + shift) * gain)
    assert is_replayed(function) and not notices(caplog)


def traps():
    """Functions that cannot be recorded. Each marks the line that the notice has to name."""
    holder = types.SimpleNamespace(total=0, weights=np.ones(4), params={"w": np.ones(4)})
    rng, seen, count = np.random.default_rng(0), [], 0

    def branch(x):
        if x.sum() > 0:  # here
            return x
        return -x

    def number(x):
        return x * float(x[0])  # here

    def conversion(x):
        return np.asarray(x) * 2  # here

    def mask(x):
        return x[x > 0].sum()  # here

    def nonzero(x):
        return np.flatnonzero(x > 0).sum()  # here

    def repeats(x):
        return np.repeat(x, (x > 0) + 1).sum()  # here

    def sliced(x):
        return x[: x.argmax() + 1].sum()  # here

    def row(x):
        return np.stack([x, -x])[(x[0] > 0) * 1] + 1  # here

    def listed(x):
        return sum(x.tolist())  # here

    def text(x):
        return f"{x[0]:.3f}"  # here

    def attribute(x):
        holder.total = holder.total + x.sum()  # here
        return holder.total

    def closure_array(x):
        return x * (holder.weights + 1)  # here

    def params(x):
        return x * (holder.params["w"] + 1)  # here

    def closure_generator(x):
        return x + rng.normal()  # here

    def global_generator(x):
        return x * (GLOBAL_RNG.random() < 2)  # here

    def global_random(x):  # here
        return x * (random.random() < 2)

    def new_generator(x):
        return (x + np.random.default_rng().normal()) * 0 == 0  # here

    def appends(x):
        seen.append(1)  # here
        return x * len(seen)

    def counts(x):
        nonlocal count
        count += 1  # here
        return x * count

    def keeps(x):
        GLOBAL_LIST.append(x * 2)  # here
        return np.array(GLOBAL_LIST[-1].shape)

    def changes_argument(x):
        x += 1  # here
        return x.sum()

    def accumulates(x):
        total = np.zeros(4)
        np.add(total, x, out=total)  # here
        return total * 2

    def prints(x):
        print(end="")  # here
        return x

    return holder, {name: value for name, value in locals().items() if callable(value)}


@pytest.mark.parametrize("name", traps()[1])
def test_what_cannot_be_recorded_runs_plain_with_one_notice_that_names_the_line(name, caplog):
    (our_holder, ours), (their_holder, theirs) = traps(), traps()
    recorded = caffepg.jit(ours[name])
    for seed in range(12):
        for holder in (our_holder, their_holder) if seed > 7 else ():
            holder.weights += 1
            holder.params["w"] += 1
        our_x, their_x = data(seed), data(seed)
        assert same_bits((recorded(our_x), our_x), (theirs[name](their_x), their_x))
    assert type(our_holder.params["w"]) is np.ndarray
    lines, first = inspect.getsourcelines(ours[name])
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    (notice,) = notices(caplog)
    assert f"{__file__}, line {line}: {name} runs plain" in notice


def test_an_error_that_the_function_catches_is_still_caught():
    def function(x):
        try:
            return caffepg.estimators.kl_terms(x)
        except caffepg.CaffePGError:
            return None

    assert_same_calls(function, [(np.ones(3),)] * 5 + [(-np.ones(3),)])


def test_an_error_in_a_replay_is_that_of_the_plain_function():
    function = caffepg.jit(lambda x, y: x[x.astype(int)] * (1 / y))
    for _ in range(4):
        function(np.zeros(2), 1.0)
    with pytest.raises(ZeroDivisionError):
        function(np.zeros(2), 0.0)
    with pytest.raises(IndexError):
        function(np.full(2, 5.0), 1.0)
    assert is_replayed(function) and same_bits(function(np.ones(2), 2.0), np.full(2, 0.5))


def test_a_result_belongs_to_the_caller():
    pair = collections.namedtuple("pair", "first second")
    function = caffepg.jit(lambda x: pair(x * 2, [np.ones(2), x[:2] + 0]))
    results = []
    for seed in range(7):
        results.append(function(data(seed)))
        results[-1].second[0][:] += seed
    for seed, result in enumerate(results):
        assert same_bits(result, pair(data(seed) * 2, [np.ones(2) + seed, data(seed)[:2]]))
    assert is_replayed(function)


def test_a_recorded_function_sees_arrays_and_may_call_another():
    inner = caffepg.jit(lambda x, y: x * y if isinstance(x, np.ndarray) else None)

    def outer(x, y):
        return inner(x, y) if isinstance(y, float) and len(x) == x.shape[0] else None

    assert is_replayed(assert_same_calls(outer, [(data(i), i / 3) for i in range(6)]))


def test_an_objects_recordings_end_with_it():
    model = Model()
    for seed in range(5):
        model.recorded(data(seed))
    key, reference = id(model), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None and key not in Model.recorded.recordings.by_owner
    finally:
        gc.enable()


def test_a_function_with_recordings_can_be_pickled():
    function = assert_same_calls(lambda x: x * 2, [(data(0),)] * 4)
    assert same_bits(pickle.loads(cloudpickle.dumps(function))(data(1)), data(1) * 2)


def test_threads_may_share_a_function():
    function, wrong = caffepg.jit(lambda x: np.sort(x @ x.T).sum(axis=0)), []

    def work(seed):
        x = data(seed, (60, 60))
        expected = function.__wrapped__(x)
        wrong.extend(i for i in range(200) if not same_bits(function(x), expected))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and is_replayed(function)


def test_switched_off_it_runs_plain():
    with decorator.switched_off():
        function = assert_same_calls(lambda x: x * 2, [(data(0),)] * 5)
    assert not caches_of(function)


def test_only_functions_are_accepted():
    def generator():
        yield

    for given in (generator, np.exp, Model, 3):
        with refused("jit takes a function"):
            caffepg.jit(given)
    assert same_bits(caffepg.jit(Model().plain)(data(0)), Model().plain(data(0)))
