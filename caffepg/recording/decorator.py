"""`caffepg.jit`: decides for each call whether it is replayed, recorded or run plain."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import pickle
import random
import sys
import threading
import weakref
from typing import Any, Callable, Iterator, NamedTuple, TypeVar, cast

import numpy as np

from caffepg import tracing
from caffepg.backend.tuned import native
from caffepg.errors import CaffePGError, log
from caffepg.recording import arguments, autograd_support, tree
from caffepg.recording.program import ARGUMENTS, NAMED_ARGUMENTS, PLAIN_VALUES, Program
from caffepg.recording.proxy import Traced, real
from caffepg.recording.reads import Guard, Reads
from caffepg.recording.tape import Problem, Tape

Function = TypeVar("Function", bound=Callable[..., Any])
_MOST_RECORDINGS = 16  # of one function, or of one object's method
_MOST_ATTEMPTS = 256
# Each call earns one unit of credit, so a function whose arguments keep changing spends only a
# small share of its time on recordings that are never replayed.
_FIRST_CREDIT = 16_000
_COST_OF_RECORDING = 500
_COST_OF_LOOKING = 20
_CALLS_THAT_PAY = 64  # A rare kind of call, such as a short last batch, waits for this many.
_switches: list[object] = []  # While it has any, all functions run plain.


def jit(function: Function) -> Function:
    """Record a function's calls of numpy and caffepg, and replay them without Python.

    The results are those of the plain function, bit for bit. The first call runs plain, the next
    two are recorded, and later ones are replayed. Arrays and floats among the arguments are inputs.
    Another shape, dtype, int, bool, string or object gets a recording of its own, and so does a
    change of a number in `self` or in the closure. A module's globals are taken to be constant.

    A function that cannot be recorded runs plain, and one warning names the line that is the cause.
    docs/how-to/jit.md lists such causes.

    Args:
        function: A function or a method that is written in Python.

    Returns:
        A function with the same arguments and results.

    Raises:
        CaffePGError: `function` is something else, such as a generator function.
    """
    inner = getattr(function, "__func__", function)
    is_lazy = inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner)
    if is_lazy or not inspect.isfunction(inner):
        raise CaffePGError(f"jit takes a function or a method that returns, not {function!r:.80}")
    if inspect.ismethod(function):  # The recordings then live as long as the result does.
        return cast(Function, functools.partial(_wrapped(inner, False), function.__self__))
    if inner is not function:  # It is a static method or a class method.
        kind: Any = type(function)
        return kind(jit(inner))
    return cast(Function, _wrapped(inner, inner.__code__.co_varnames[:1] == ("self",)))


def jit_part(method: Function) -> Function:
    """Do what `jit` does for a method of caffepg's own, whose object and arguments are not read.

    Such a method tells the recording itself what can change, through caffepg/tracing.py.
    """
    return cast(Function, _wrapped(method, is_method=True, is_own=True))


def _wrapped(
    function: Callable[..., Any], is_method: bool, is_own: bool = False
) -> Callable[..., Any]:
    recordings = Recordings(function, is_method, is_own)

    @functools.wraps(function)
    def wrapper(*given: Any, **named: Any) -> Any:
        if tracing.state.tape is not None or _switches:
            return function(*given, **named)
        cache = recordings.by_owner.get(id(given[0]) if is_method and given else None)
        if cache is None:
            cache = recordings.cache_for(given)
        cache.calls += 1
        for replay in cache.replays:
            result = replay(given, named)
            if result is not NotImplemented:
                return result
        return recordings.learn(cache, given, named)

    vars(wrapper)["recordings"] = recordings
    return wrapper


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Make all functions of this process run plain while the context is open."""
    switch = object()
    _switches.append(switch)
    try:
        yield
    finally:
        _switches.remove(switch)


class _Run(NamedTuple):
    """What is kept of a tape, to compare the next one with."""

    notes: list[Any]
    watched: list[Any]


class Cache:
    """The recordings of a function, or of a method for one object.

    Attributes:
        replays: The finished recordings, the newest first.
        problem: Why no further recording is tried.
        sightings: How often each kind of arguments has found no recording.
        attempts: For each kind of call that has run plain, its latest run on proxies, or None.
    """

    def __init__(self, has_owner: bool) -> None:
        self.has_owner = has_owner
        self.replays: tuple[Callable[..., Any], ...] = ()
        self.problem: Problem | None = None
        self.sightings: collections.Counter[Any] = collections.Counter()
        self.attempts: dict[Any, _Run | None] = {}
        self.lock = threading.Lock()
        self.calls = 0
        self.spent = 0


class Recordings:
    """Makes the recordings of one function."""

    def __init__(self, function: Callable[..., Any], is_method: bool, is_own: bool) -> None:
        self._function = function
        self._is_own = is_own
        self._is_method = is_method
        self._has_warned = False
        self.by_owner: dict[int | None, Cache] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, (self._function, self._is_method, self._is_own)

    def cache_for(self, given: tuple[Any, ...]) -> Cache:
        """Return the cache for a call. An object's recordings must not keep the object alive."""
        if self._is_method and given and type(given[0]).__weakrefoffset__:
            weakref.finalize(given[0], self.by_owner.pop, id(given[0]), None).atexit = False
            return self.by_owner.setdefault(id(given[0]), Cache(has_owner=True))
        return self.by_owner.setdefault(None, Cache(has_owner=False))

    def learn(self, cache: Cache, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Run a call that no recording fits, and take the next step towards one."""
        if cache.problem or not cache.lock.acquire(blocking=False):
            return self._function(*given, **named)
        try:
            return self._learn(cache, given, named)
        finally:
            cache.lock.release()

    def _learn(self, cache: Cache, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        function = self._function
        if len(cache.sightings) + len(cache.attempts) > _MOST_ATTEMPTS:
            cache.sightings.clear()
            cache.attempts.clear()
        if _FIRST_CREDIT + cache.calls - cache.spent < _COST_OF_RECORDING:
            self._warn(self._problem("keeps meeting new shapes, whole numbers or attributes"))
            return function(*given, **named)
        kind = arguments.described((given, named))
        cache.sightings[kind] += 1
        if cache.replays and cache.sightings[kind] < min(cache.calls // 8, _CALLS_THAT_PAY):
            return function(*given, **named)

        cache.spent = max(cache.spent, cache.calls) + _COST_OF_LOOKING
        reads = Reads()
        if not self._is_own:
            reads.find(function, arguments.objects((given, named)))
        if reads.problems or "raise" in np.geterr().values():
            self._give_up(cache, next(iter(reads.problems), None))
            return function(*given, **named)
        key = (kind, *(guard.key for guard in reads.guards))
        if key not in cache.attempts:
            result = self._observed(cache, reads, lambda: function(*given, **named))
            cache.attempts[key] = None
            return result
        cache.spent += _COST_OF_RECORDING
        return self._observed(cache, reads, lambda: self._recorded(cache, key, reads, given, named))

    def _observed(self, cache: Cache, reads: Reads, run: Callable[[], Any]) -> Any:
        """Run the function, and give up if it has an effect that a replay would not have."""
        if self._is_own:
            return run()
        before = _global_random_state()
        result = run()
        for guard in reads.guards:
            if not guard.holds():
                self._give_up(cache, Problem("changes an object outside itself", *guard.place))
        if before != _global_random_state():
            self._give_up(cache, self._problem("draws from a global random generator"))
        for leaf in tree.leaves(result):
            if not (type(leaf) is np.ndarray or isinstance(leaf, PLAIN_VALUES)):
                self._give_up(cache, self._problem(f"returns a {type(leaf).__name__}"))
        return result

    def _recorded(self, cache: Cache, key: Any, reads: Reads, given: Any, named: Any) -> Any:
        """Run the function on proxies. The second such run of a kind makes the replay."""
        if "autograd" in sys.modules:
            autograd_support.register()
        earlier = cache.attempts[key]
        program = Program() if earlier else None
        tape = Tape(self._function, program)
        skipped = int(cache.has_owner)  # The cache has settled which object `self` is.
        rest = program and program.guards.call(operator.getitem, ARGUMENTS, slice(skipped, None))
        with _traced_params([] if earlier else reads.params), tracing.writing_to(tape):
            positional = arguments.traced(tape, given[skipped:], rest)
            keywords = arguments.traced(tape, named, NAMED_ARGUMENTS)
            result = self._function(*given[:skipped], *positional, **keywords)
            operand = None if tape.problem else tape.returned(result)
        result = _detached(result) if program else real(result)
        del positional, keywords
        if tape.has_live_proxies() and not tape.problem:
            gc.collect()
            tape.check_leaks()

        if tape.problem:
            self._give_up(cache, tape.problem)
        elif not (earlier and earlier.watched == _watched(tape)):
            cache.attempts[key] = _Run(tape.notes, _watched(tape))
        elif problem := _difference(earlier.notes, tape.notes):
            self._give_up(cache, problem)
        elif all(guard.holds() for guard in reads.guards):
            del cache.attempts[key]
            self._finish(cache, tape, reads, operand, given[0] if skipped else None)
        return result

    def _finish(self, cache: Cache, tape: Tape, reads: Reads, result: Any, owner: Any) -> None:
        program = tape.program
        assert program
        locks = [lock for own in reads.ours for lock in getattr(own, "_locks", ())]
        for lock in dict.fromkeys(locks):
            program.locks.lock(lock)
        guards = program.guards
        own = owner is not None and guards.call(operator.getitem, ARGUMENTS, 0)
        watched = [Guard(getattr, (x, name), value, ()) for x, name, value in tape.watched.values()]
        for guard in [*reads.guards, *watched]:
            given = [own if own and x is owner else x for x in guard.arguments]
            expected = own if own and guard.value is owner else guard.value
            guards.expect(guards.call(guard.get, *given), expected, guard.is_by_value)
        try:
            replay = program.compiled(native.replay_compiler(), result)
        except (CaffePGError, ImportError) as error:
            self._give_up(cache, self._problem(f"needs C++ that cannot be built ({error})"))
        else:
            cache.replays = (replay, *cache.replays[: _MOST_RECORDINGS - 1])

    def _problem(self, cause: str) -> Problem:
        code = self._function.__code__
        return Problem(cause, code.co_filename, code.co_firstlineno)

    def _give_up(self, cache: Cache, problem: Problem | None) -> None:
        if problem and not cache.problem:
            cache.problem = problem
            cache.attempts.clear()
            self._warn(problem)

    def _warn(self, problem: Problem) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_shipped = (self._function.__module__ or "").startswith("caffepg.")
            (log.debug if is_shipped else log.warning)(
                "%s, line %d: %s runs plain, because it %s",
                *(problem.file, problem.line, self._function.__name__, problem.cause),
            )


def _detached(result: Any) -> Any:
    """Return a result whose arrays the replays will not overwrite."""
    result = real(result)
    copies = {id(x): x.copy("K") for x in tree.leaves(result) if type(x) is np.ndarray}
    return tree.mapped(lambda leaf: copies.get(id(leaf), leaf), result)


@contextlib.contextmanager
def _traced_params(dicts: list[dict[Any, Any]]) -> Iterator[None]:
    """Put proxies of no recording into dicts of parameters, so that a tape sees numpy use them."""
    for params in dicts:
        params.update({name: Traced(x, None, 0) for name, x in params.items()})
    try:
        yield
    finally:
        for params in dicts:
            params.update(real(dict(params)))


def _global_random_state() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _watched(tape: Tape) -> list[Any]:
    return [Guard(getattr, (), value, ()).key for *_, value in tape.watched.values()]


def _difference(one: list[Any], other: list[Any]) -> Problem | None:
    """Return the first call in which two runs differ."""
    for ours, theirs in itertools.zip_longest(one, other):
        if ours != theirs:
            cause = "uses a value that differs from call to call, and is not an argument"
            return Problem(cause, *(theirs or ours)[0])
    return None
