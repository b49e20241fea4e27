"""The protocol between the core and an engine. The core decides; a backend carries out.

It has three separable parts: view (`Layer`, `Value`), build (`Builder`) and step (`Runner`).
"""

from unifreeze._state import Notes, Resolved
from unifreeze.backend._arrays import Arrays
from unifreeze.backend._backend import PROTOCOL_VERSION, Backend
from unifreeze.backend._boundary import Boundary, Cause, Stop, boundary_of, downstream
from unifreeze.backend._build import Builder, Children, LinearForm, Ops, Wiring
from unifreeze.backend._cut import Cut, Purpose, Request, Split, find_cut
from unifreeze.backend._kernels import Choice, Kernels
from unifreeze.backend._low_rank import LowRank
from unifreeze.backend._meter import Cost, Held, Meter, Profile
from unifreeze.backend._peers import Peers, Share
from unifreeze.backend._step import (
    Feed,
    Item,
    Options,
    Runner,
    Setup,
    Stepper,
    Unit,
    Work,
    snapshot,
)
from unifreeze.backend._structure import (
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

__all__ = [
    "PROTOCOL_VERSION",
    "Arrays",
    "Backend",
    "Batch",
    "Boundary",
    "Builder",
    "Cause",
    "Children",
    "Choice",
    "Cost",
    "Cut",
    "Feed",
    "Held",
    "Item",
    "Kernels",
    "Layer",
    "LinearForm",
    "LowRank",
    "Meter",
    "Nature",
    "Notes",
    "Operation",
    "Ops",
    "Options",
    "Peers",
    "Profile",
    "Purpose",
    "Request",
    "Resolved",
    "Runner",
    "Setup",
    "Share",
    "Split",
    "Stepper",
    "Stop",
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
    "own_loss",
    "scored_logits",
    "snapshot",
]
