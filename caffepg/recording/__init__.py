"""`caffepg.jit`, which records a function's calls once and replays them without Python.

decorator.py decides when to record. A recording runs the function on the proxies of proxy.py, which
note their calls on the tape of tape.py. loops.py turns the common calls into numpy's inner loops,
and program.py assembles the steps that backend/tuned/replay.hpp runs. reads.py finds what else the
function reads, which each replay has to compare first.
"""
