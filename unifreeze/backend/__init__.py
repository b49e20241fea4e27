"""The protocol between the core and an engine. The core decides; a backend carries out.

It has four separable parts: view (`Layer`, `Value`), build (`Builder`), arrays (`Arrays`) and step
(`Runner`).
"""

from unifreeze._cache._session import CacheSession
from unifreeze._state import Notes, Resolved
from unifreeze.backend._arrays import Arrays
from unifreeze.backend._backend import PROTOCOL_VERSION, Backend, GlobalGenerator, TransformersModel
from unifreeze.backend._boundary import Boundary, Cause, Stop, boundary_of, downstream
from unifreeze.backend._build import Builder, Child, Children, LinearForm, Ops, Wiring, native_of
from unifreeze.backend._cut import Cut, NoCut, Purpose, Split, find_cut
from unifreeze.backend._graph_runner import GraphRunner
from unifreeze.backend._kernels import Choice, Kernels
from unifreeze.backend._low_rank import LowRank
from unifreeze.backend._meter import Cost, Held, Meter, Profile
from unifreeze.backend._observed import Observed
from unifreeze.backend._prefix import LoopRunner, PrefixOptions, PrefixRunner, Rows, Scores
from unifreeze.backend._step import Feed, Peers, Runner, Setup, Share, Stepper, snapshot
from unifreeze.backend._structure import (
    Array,
    Batch,
    input_names,
    leaves_in,
    logits_of,
    main_output,
    map_leaves,
    own_loss,
    scored_logits,
)
from unifreeze.backend._view import Layer, Nature, Operation, Value
from unifreeze.backend._work import Item, Options, Unit, Work

__all__ = [
    "PROTOCOL_VERSION",
    "Array",
    "Arrays",
    "Backend",
    "Batch",
    "Boundary",
    "Builder",
    "CacheSession",
    "Cause",
    "Child",
    "Children",
    "Choice",
    "Cost",
    "Cut",
    "Feed",
    "GlobalGenerator",
    "GraphRunner",
    "Held",
    "Item",
    "Kernels",
    "Layer",
    "LinearForm",
    "LoopRunner",
    "LowRank",
    "Meter",
    "Nature",
    "NoCut",
    "Notes",
    "Observed",
    "Operation",
    "Ops",
    "Options",
    "Peers",
    "PrefixOptions",
    "PrefixRunner",
    "Profile",
    "Purpose",
    "Resolved",
    "Rows",
    "Runner",
    "Scores",
    "Setup",
    "Share",
    "Split",
    "Stepper",
    "Stop",
    "TransformersModel",
    "Unit",
    "Value",
    "Wiring",
    "Work",
    "boundary_of",
    "downstream",
    "find_cut",
    "input_names",
    "leaves_in",
    "logits_of",
    "main_output",
    "map_leaves",
    "native_of",
    "own_loss",
    "scored_logits",
    "snapshot",
]
