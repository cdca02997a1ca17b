"""Times JAX's compilation for the peers that are written in JAX."""

from __future__ import annotations

from typing import Any

from caffepg.interop.compare.recorder import Recorder


def watch(recorder: Recorder) -> None:
    """Count the time that JAX spends on tracing, lowering and compiling as compilation."""
    import jax.monitoring

    def listen(event: str, began: float, ended: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            recorder.add_compilation(began, ended)

    jax.monitoring.register_event_time_span_listener(listen)
