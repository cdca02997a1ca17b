"""Each C++ kernel gives the bits of its numpy version, on plain arguments and on awkward ones."""

import copy
import inspect
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import caffepg
from caffepg import kernels
from caffepg.backend.tuned import native
from tests.helpers import examples, same_weights, shell

pytestmark = pytest.mark.binding  # The kernels are compiled for each Python and numpy.


def with_another_rank(count, total, squares):
    return [count + 2, total + 3, squares + 5]


def refuse(what):
    raise caffepg.CaffePGError(what)


def outcome(kernel, arguments):
    try:
        return kernel(*arguments)
    except caffepg.CaffePGError as error:
        return str(error)


class Arguments:
    """Draws the arguments of each kernel. `spoil` may give an array another layout or type."""

    def __init__(self, seed, rows, width, spoil):
        self.rng, self.rows, self.width, self.spoil = (
            np.random.default_rng(seed),
            rows,
            width,
            spoil,
        )

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def floats(self, *shape):
        return self.spoil(self.rng.normal(size=shape).astype(np.float32))

    def blobs(self, rows):
        shapes = {"a": (rows, self.width), "b": (rows,), "c": (rows, 2, self.width)}
        return {name: self.rng.normal(size=x).astype(np.float32) for name, x in shapes.items()}

    def sources(self, rows):
        return {name: self.spoil(array) for name, array in self.blobs(rows).items()}

    def selection(self, length):
        chosen = self.rng.permutation(length)[: self.rows]
        slices = [slice(None), slice(self.rows), slice(1, None, 2)]
        return self.one_of([chosen, chosen - length, *slices])

    def columns(self):
        picks = self.rng.integers(1, self.width + 1)
        table = np.array([self.rng.permutation(self.width)[:picks] for _ in range(40)])
        return table, self.rng.permutation(40)[: self.rows]

    def all_finite(self):
        array = self.floats(self.rows, self.width) * 3e37
        for _ in range(self.rng.integers(2) * bool(self.rows)):
            array.flat[self.rng.integers(array.size)] = self.rng.choice([np.nan, np.inf, -np.inf])
        return (array,)

    def require_finite(self):
        return *self.all_finite(), refuse, "the array"

    def require_within(self):
        return self.one_of([0.5, -1.0, 0, np.nan, np.inf, np.float32(2)]), 0, np.inf, refuse

    def finite_copy(self):
        (table,) = self.all_finite()
        forms = [table, list(table), table.tolist(), [*table[:1], *table[1:].astype(float)]]
        shapes = [(self.rows, self.width)] * 3 + [(self.rows,), (self.width, self.rows)]
        return self.one_of(forms), self.one_of(shapes)

    def finite_numbers(self):
        odd = [np.nan, "a", None, np.ones(2), np.float16(2), True]
        kinds = [0.5, 3, np.float32(0.1), np.float64(0.1)] * 9 + odd
        return [self.one_of(kinds) for _ in range(self.rows)], self.one_of([self.rows] * 5 + [3])

    def feed(self):
        sources = self.sources(30)
        sources["c"] = self.rng.integers(256, size=sources["c"].shape, dtype=np.uint8)
        return self.blobs(9), sources, self.selection(30)

    def read(self):
        others = {"d": self.rng.random(30) < 0.5, "e": self.rng.integers(9, size=(30, self.width))}
        return {**self.sources(30), **others}, self.selection(30)

    def write(self):
        rows = self.selection(30)
        sources = self.sources(len(np.arange(30)[rows]))
        del sources["b"]
        return self.blobs(30), sources, rows

    def pick(self):
        return self.floats(self.rows, self.width), *self.columns()

    def scatter(self):
        columns, rows = self.columns()
        weights = self.floats(self.rows, *columns.shape[1:] * self.rng.integers(2))
        return weights, self.rng.normal(), columns, rows, self.width

    def standardize(self):
        values = self.one_of([self.floats(self.rows, self.width) + 100, *self.all_finite()])
        return values, self.one_of([None, with_another_rank])

    def quantile_sums(self):
        levels = self.rng.random(3 * self.width).astype(np.float32)
        return self.floats(self.rows, 3 * self.width), self.floats(self.rows, 5), levels

    def interpolate(self):
        targets = self.blobs(self.rows)
        return targets, {**self.blobs(self.rows), "c": self.spoil(targets["c"] + 1)}, 0.005

    def integers(self):
        return self.rng, self.one_of([1, 2, 7, 1000, 3 * 2**30, 2**32, 2**40]), self.rows

    def best(self):
        sizes = self.rng.integers(1, 5, self.rng.integers(1, 4))
        shape = (self.rows, sizes.sum())
        noise = self.rng.normal(size=shape) if self.rng.integers(2) else None
        mask = self.rng.random(shape) < 0.6 if self.rng.integers(2) else None
        scores = self.floats(*shape).round()  # Rounding makes ties.
        scores[self.rng.random(shape) < 0.003] = np.nan
        return scores, noise, mask, sizes

    def append(self):
        return self.blobs(30), self.sources(self.rows), self.one_of([0, 5, 25])

    def store(self):
        row = {**self.sources(self.rows), 0: self.rng.normal(size=self.rows).tolist()}
        row[1] = self.rng.random((self.rows, self.width)) < 0.5
        row[2] = list(range(self.rows))
        columns = {key: np.zeros((3, *np.shape(x)), np.asarray(x).dtype) for key, x in row.items()}
        columns["a"] = columns["a"].astype(np.float32)
        return columns, row, 1


NAMES = [name for name in vars(kernels) if callable(getattr(Arguments, name, None))]
NAMES = [name for name in NAMES if not name.startswith("_")]
SPOILS = [
    lambda array: array,
    lambda array: array.astype(float),
    lambda array: array[::-1],
    lambda array: array.astype(">f4"),
    np.asfortranarray,
]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert list(ours) == list(theirs)
        assert_same(tuple(ours.values()), tuple(theirs.values()))
    elif isinstance(ours, (tuple, list)):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    elif isinstance(ours, np.random.Generator):
        assert ours.bit_generator.state == theirs.bit_generator.state
    elif isinstance(ours, np.ndarray):
        assert_array_equal(ours, theirs, strict=True)
    else:
        assert ours == theirs or repr(ours) == repr(theirs) == "nan"


def test_every_kernel_is_replaced_and_tested():
    assert native.available()
    in_python = [name for name, value in vars(kernels).items() if inspect.isfunction(value)]
    assert all(name.startswith("_") for name in in_python)
    assert [name for name, value in vars(kernels).items() if inspect.isbuiltin(value)] == NAMES


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=examples(20))
@given(
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 2, 9, 23]),
    st.sampled_from([1, 3, 8, 21]),
    st.sampled_from([SPOILS[0]] * 4 + SPOILS),
)
def test_a_kernel_gives_the_bits_of_numpy(name, seed, rows, width, spoil):
    assert native.available()
    kernel = getattr(kernels, name)
    ours, theirs = (getattr(Arguments(seed, rows, width, spoil), name)() for _ in range(2))
    assert_same((outcome(kernel, ours), ours), (outcome(kernel.__self__, theirs), theirs))


def test_bad_arguments_raise_numpys_errors_and_write_nothing_out_of_bounds():
    assert native.available()
    table, rows = np.zeros((4, 2), np.float32), np.arange(4)
    columns, frozen = np.full((4, 1), 2), copy.copy(table)
    frozen.flags.writeable = False
    for error, kernel, *arguments in [
        (IndexError, kernels.feed, {0: table}, {0: table}, rows + 1),
        (KeyError, kernels.feed, {0: table}, {}, rows),
        (ValueError, kernels.feed, {0: table}, {0: table.T.copy()}, slice(None)),
        (ValueError, kernels.feed, {0: frozen}, {0: table}, rows),
        (ValueError, kernels.write, {0: table}, {0: table[:3]}, rows),
        (IndexError, kernels.pick, table, columns, rows),
        (IndexError, kernels.scatter, table[:, 0].copy(), 1.0, columns, rows, 2),
        (IndexError, kernels.store, {0: table}, {0: table[0]}, 4),
        (TypeError, kernels.pick, table),
        (ZeroDivisionError, kernels.standardize, table, lambda count, total, _: count / total),
    ]:
        with pytest.raises(error):
            kernel(*arguments)


def test_the_kernels_keep_no_references():
    assert native.available()
    for name in NAMES:
        for spoil in SPOILS:
            arguments = getattr(Arguments(0, 9, 3, spoil), name)()
            arrays = [x for x in arguments if isinstance(x, (np.ndarray, dict, list))]
            before = list(map(sys.getrefcount, arrays))
            result = outcome(getattr(kernels, name), arguments)
            if isinstance(result, (np.ndarray, dict)):
                fresh = object()  # What getrefcount adds itself depends on the version of Python.
                assert sys.getrefcount(result) == sys.getrefcount(fresh)
            assert list(map(sys.getrefcount, arrays)) == before


def test_without_pythons_headers_numpy_trains_to_the_same_bits_and_says_so():
    script = (
        "import sysconfig, caffepg; sysconfig.get_path = lambda name: 'nowhere'\n"
        "for env in ('CartPole-v1', 'Pendulum-v1'): caffepg.train('ppo', env, out=env, **{})"
    )
    options = {"steps": 200, "n_envs": 2, "n_steps": 50, "n_epochs": 2, "preset": False}
    assert "Python.h" in shell(sys.executable, "-c", script.format(options)).stderr
    for env in ("CartPole-v1", "Pendulum-v1"):
        ours = caffepg.train("ppo", env, out=f"{env} again", **options).policy
        assert same_weights(caffepg.load(env), ours)
