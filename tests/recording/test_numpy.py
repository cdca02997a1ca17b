"""Random numpy programs give the same bits recorded and plain."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg.recording.program import CALL, LOOP
from tests.helpers import caches_of, examples, is_replayed, same_bits

pytestmark = [
    pytest.mark.binding,  # Each Python has its own numpy, whose loops and promotion rules differ.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

UNARY = "exp expm1 log log1p tanh arctanh sin cos sqrt square sign abs floor rint isnan cbrt"
BINARY = "add subtract multiply divide maximum minimum logaddexp less logical_and power arctan2"
OPERATORS = "+ - * / // % ** < >= == != & | ^"
REDUCTIONS = "sum mean max min argmax std any cumsum"
LINES = [
    *(f"y = np.{name}(a)" for name in UNARY.split()),
    *(f"y = np.{name}(a, b)" for name in BINARY.split()),
    *(f"y = a {sign} {other}" for sign in OPERATORS.split() for other in ("b", "b", "2", "0.1")),
    *(f"y = 3 {sign} a" for sign in OPERATORS.split()),
    *(f"y = a.copy(); y {sign}= b" for sign in "+-*/"),
    *(f"y = a.{name}({axis})" for name in REDUCTIONS.split() for axis in ("", "0", "axis=-1")),
    *(f"y = np.{name}(a, axis=1, keepdims=True)" for name in ("sum", "mean", "max", "min")),
    *(f"y = a.astype({kind})" for kind in ("np.float32", "float", "bool")),
    *(f"y = a[{index}]" for index in ("0", "::-1", "::2", ":, 0", ":, None", "..., -1:", "[0, 0]")),
    "y = -a",
    "y = ~a",
    "y = a.T",
    "y = a.reshape(-1)",
    "y = a.flatten()",
    "y = a.sum().item()",
    "y = a.clip(-1, 0.5)",
    "y = a @ a.T",
    "y = a.take([0], 0)",
    "y = a.take(np.arange(1), 0)",
    "y = np.vdot(a, a * 1.0)",
    "y = np.exp(a, dtype=float)",
    "y = np.where(a > b, a, b)",
    "y = np.where(a > 0, 1, a)",
    "y = np.concatenate([a, a])",
    "y = np.split(a, [1])[0] * 2",
    "y = np.sort(a)",
    "y = np.zeros_like(a); y[..., :1] = 1.5; y[-1] = a[0]",
    "y = a.copy(); y[1:] += y[:-1]",
    "y = a.copy(); y[a > 0] = 7",
    "y = a.copy(); y[0] *= b",
    "y = a * 1.0; np.maximum(y, b, out=y)",
    "y = a * 1.0; z = y[:1]; z += 1",
    "y = a + np.arange(a.shape[-1])",
    "y = a * rng.standard_normal(a.shape)",
    "y = a[rng.integers(len(a), size=5)]",
]
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 100.0]


def inputs(layout, seed):
    """Arrays whose shapes, types and strides follow from `layout`, and values from `seed`."""
    choose, draw = np.random.default_rng(layout), np.random.default_rng([layout, seed])
    rows, columns = choose.choice([1, 2, 3, 7, 8, 9, 33, 150], 2)
    has_special = choose.random() < 0.3
    arrays = []
    for shape in [(rows, columns), (rows, columns), (rows, 1), (columns,)]:
        dtype = np.dtype(choose.choice(["f4", "f4", "f4", "f8", "f8", "i8", "u1", "?"]))
        values = draw.normal(size=shape) * 2
        if dtype.kind != "f":
            values = np.abs(values).round()
        elif has_special:
            values = np.where(draw.random(shape) < 0.4, draw.choice(SPECIAL, shape), values)
        array = values.astype(dtype)
        forms = [
            array,
            array,
            array,
            np.asfortranarray(array),
            array[::-1],
            array.repeat(2, 0)[::2],
        ]
        arrays.append(forms[choose.integers(len(forms))])
    return [*arrays, float(draw.normal()), np.float32(draw.normal())]


def compiled(lines):
    body = "".join(f"    {line}\n" for line in lines)
    scope = {"np": np}
    exec(f"def program(rng, *given):\n    v = list(given)\n{body}    return v[len(given):]", scope)
    return scope["program"]


def random_program(layout, length):
    """Lines that numpy accepts for inputs of this layout."""
    choose, lines = np.random.default_rng([layout, 1]), []
    while len(lines) < length:
        a, b = choose.integers(6 + len(lines), size=2)
        line = f"a = v[{a}]; b = v[{b}]; {LINES[choose.integers(len(LINES))]}; v.append(y)"
        try:
            program = compiled([*lines, line])
            results = [program(np.random.default_rng(0), *inputs(layout, i))[-1] for i in range(6)]
        except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError):
            continue
        sizes = [np.size(result) for result in results]
        if 0 < max(sizes) < 30_000 and not any(np.iscomplexobj(result) for result in results):
            lines.append(line)
    return lines


@settings(max_examples=examples(60))
@given(st.integers(0, 2**32))
def test_a_random_program_gives_numpys_bits(layout):
    lines = random_program(layout, 10)
    plain, recorded = compiled(lines), caffepg.jit(compiled(lines))
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    for seed in range(6):
        found = recorded(ours, *inputs(layout, seed))
        expected = plain(theirs, *inputs(layout, seed))
        for line, *pair in zip(lines, found, expected):
            assert same_bits(*pair), line
    assert is_replayed(recorded), caches_of(recorded)[0].problem


def test_common_calls_are_replayed_as_numpys_inner_loops():
    @caffepg.jit
    def step(x, y, scale):
        z = np.logaddexp(x, -x) * scale + np.where(x > y, x**2, np.tanh(y))
        z[:, 0] += z.min(axis=1)
        return z.mean(axis=0)

    x = np.ones((20, 3), np.float32)
    for _ in range(3):
        step(x, x + 1, 0.5)
    steps, _, guards, _ = caches_of(step)[0].replays[0].__self__[1]
    kinds = [kind for kind, *_ in steps[guards:]]
    assert LOOP in kinds and CALL not in kinds
