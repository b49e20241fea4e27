"""A trainer's steps: on a compiled graph where the model has one, and else eagerly."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress

import mxnet as mx
import numpy as np
from mxnet import autograd, nd
from numpy.typing import NDArray

from unifreeze.backend import Batch, Layer, Purpose, Scores, Setup, Work, map_leaves
from unifreeze.backend._refusals import lone_example, require_trained
from unifreeze.backend._stepping import BaseStepper, ProjectingLoss, loss_of, norm, scores_of
from unifreeze_mxnet._arrays import InputCaster, Scalar, host_view
from unifreeze_mxnet._build._group import call_model
from unifreeze_mxnet._family import parameters_in
from unifreeze_mxnet._ops import seeding_at_first_draw
from unifreeze_mxnet._peers import MxnetPeers
from unifreeze_mxnet._step._binding import Binding, free_buffers, name_of
from unifreeze_mxnet._step._program import BoundGraph, Program, Programs, step_program
from unifreeze_mxnet._step._rules import widened
from unifreeze_mxnet._step._statistics import split_statistics
from unifreeze_mxnet._step._tracing import TARGET, Traced, Tracer, input_arrays, named_loss
from unifreeze_mxnet._step._update import NativeUpdate, Pairs, Update


class MxnetStepper(BaseStepper):
    parts: Mapping[str, Scalar]

    def __init__(self, setup: Setup) -> None:
        native = setup.native_optimizer
        super().__init__(setup, Update() if native is None else NativeUpdate(native))
        self._pairs: Pairs = {}  # of the last step
        self._clipped_by: nd.NDArray | None = None
        self._seed_evaluation: Callable[[], None] = lambda: None

    def configure(self, work: Work) -> None:
        self._work = work
        self._block = work.layer.native
        self.caster = InputCaster(self._block)
        self._binding: Binding | None = None  # made at the first batch, which settles all shapes
        self._programs = Programs(self._compile)
        self._why_eager = ""
        free = {name_of(item) for item in work.items if item.state.free} - set(free_buffers(work))
        frozen = {name_of(item) for item in work.items if not item.state.free}
        self.tracer = Tracer(self._block, self._setup, free, frozen)
        self._pairs = {}
        self._drop_stale_gradients()
        self._update.configure(work)

    def step(self, batch: Batch, rates: Sequence[float], seed: int) -> Scalar:
        fed = self.caster(batch)
        traced = self.graph(fed, "train")
        if isinstance(traced, str):
            self._why_eager = traced
            return self._step_eagerly(fed, batch.target, rates, seed)
        program = self._programs.get(traced, fed)
        features = program.features(input_arrays(fed))
        return self.train(program, features, fed.target, batch.target, rates, seed)

    def graph(self, batch: Batch, purpose: Purpose) -> Traced | str:
        """The model's graph for this step, or in words why it must run eagerly."""
        if self._binding is None:
            if any(parameter._deferred_init for parameter in parameters_in(self._block)):
                fed = self.caster(batch)
                with autograd.pause():  # gives deferred layers their shapes
                    call_model(self._block, fed.inputs, fed.named)
            self._binding = Binding(self._work)
        return self.tracer.graph(batch, purpose)

    def bind(self, traced: Traced, batch: Batch, purpose: Purpose) -> BoundGraph:
        """A copy of a graph, fitted to the policy and to the shapes of a batch."""
        assert self._binding is not None
        trace = traced.read()
        arrays, trainable = self._binding.bind(trace, training=purpose != "evaluate")
        return BoundGraph(trace, arrays, trainable, input_arrays(self.caster(batch)))

    def _compile(self, traced: Traced, batch: Batch) -> Program:
        return step_program(self.bind(traced, batch, "train"))

    def train(
        self,
        program: Program,
        features: Sequence[nd.NDArray],
        target: object,
        given: object,
        rates: Sequence[float],
        seed: int,
    ) -> Scalar:
        """One step from the edge of a program. `given` is the target as the user passed it."""
        assert self._binding is not None
        self.tracer.end_step()
        if program.random:
            self._reseed(seed)  # takes milliseconds, so it is spared where nothing is random
        self._binding.pull()
        for_loss = None if program.random else partial(self._reseed, seed)
        with autograd.record(), seeding_at_first_draw(for_loss):
            loss, _ = self._program_loss(program, features, target, given, training=True)
        return self._descend(loss, program.counts, program.used, rates)

    def evaluate(self, layer: Layer, batch: Batch) -> Scores:
        fed = InputCaster(layer.native)(batch)
        if self._pairs:  # it has trained, so a cut may have traced this batch in vain
            self.tracer.end_step()
        with autograd.pause(), seeding_at_first_draw(self._seed_evaluation):
            output = call_model(layer.native, fed.inputs, fed.named)
            return _scored(*self._loss(output, fed.target, batch.target, training=False))

    def score(
        self, program: Program, features: Sequence[nd.NDArray], target: object, given: object
    ) -> Scores:
        """Like `evaluate`, from the edge of a program."""
        assert self._binding is not None
        self.tracer.end_step()
        self._binding.pull()
        if program.noisy:
            self._seed_evaluation()
        for_loss = None if program.noisy else self._seed_evaluation
        with autograd.pause(), seeding_at_first_draw(for_loss):
            return _scored(*self._program_loss(program, features, target, given, training=False))

    @contextmanager
    def seeded(self, layer: Layer, seed: int) -> Iterator[None]:
        onward: list[int] = []  # the state cannot be read, so it goes on from a number drawn before

        def reseed() -> None:
            onward.append(int(nd.random.randint(0, 2**31 - 1, shape=1).asscalar()))
            mx.random.seed(seed)

        self._seed_evaluation = reseed
        try:
            with seeding_at_first_draw(reseed):
                yield
        finally:
            self._seed_evaluation = lambda: None
            if onward:
                mx.random.seed(onward[0])

    def notes(self) -> list[str]:
        notes = ["The step is hybridized."]
        if self._why_eager:
            notes = [f"The step runs eagerly, because {self._why_eager}."]
        if self._binding is not None and self._binding.separate_biases:
            notes.append(
                f"{self._binding.separate_biases} biases are added apart from their frozen "
                "weights, since MXNet would give them no gradient. That costs no gradient for the "
                "weights."
            )
        notes += super().notes()
        if any(unit.rows for unit in self._work.units):
            notes.append("Gluon still holds a gradient buffer for the whole of each table.")
        if self._setup.precision == "bfloat16":
            notes.append("Steps compute in float32, because MXNet cannot train in bfloat16.")
        return notes

    def grad_norms(self, norm_type: float) -> dict[str, float]:
        scale = 1.0 if self._clipped_by is None else float(self._clipped_by.asscalar())
        return {key: norm(g.asnumpy(), norm_type) / scale for key, (_, g) in self._pairs.items()}

    def _to_host(self, key: str, array: nd.NDArray) -> NDArray[np.generic]:
        return array.asnumpy()

    def _from_host(self, key: str, array: NDArray[np.generic]) -> nd.NDArray:
        return nd.array(array, self.caster.context, array.dtype)

    def _reseed(self, seed: int) -> None:
        mx.random.seed(seed ^ (self._setup.peers.rank if self._setup.peers else 0))

    def _step_eagerly(self, fed: Batch, given: object, rates: Sequence[float], seed: int) -> Scalar:
        assert self._binding is not None
        if self._binding.split_norms.twins:
            items = self._work.items
            path = next(item.path for item in items if item.role == "statistic" and item.state.rows)
            raise split_statistics(path, f"this step runs eagerly, because {self._why_eager}")
        self._reseed(seed)
        self._binding.pull()
        self._binding.clear()
        with self._binding.moving_norms.watching() as counts, autograd.record():
            output = call_model(self._block, fed.inputs, fed.named)
            loss, _ = self._loss(output, fed.target, given, training=True)
        return self._descend(loss, counts, None, rates)

    def _program_loss(
        self,
        program: Program,
        features: Sequence[nd.NDArray],
        target: object,
        given: object,
        training: bool,
    ) -> tuple[nd.NDArray, nd.NDArray | None]:
        """Like `_loss`, from a program's edge."""
        if self._setup.named:
            if program.output_shape:
                self._setup.check(program.output_shape, host_view(given))
            loss, logits = program.rest(features, {TARGET: target})
            return loss, logits
        outputs = program.rest(features, {})
        output = map_leaves(outputs.__getitem__, program.structure)
        return self._loss(output, target, given, training)

    def _loss(
        self, output: object, target: object, given: object, training: bool
    ) -> tuple[nd.NDArray, nd.NDArray | None]:
        """The loss, and in an evaluation what the accuracy is read from. It notes the parts."""
        setup = self._setup

        def check(shape: tuple[int, ...]) -> None:
            setup.check(shape, host_view(given))

        if callable(setup.loss):  # targets are never 16-bit, and operators take one type
            output = map_leaves(lambda x: widened(x) if isinstance(x, nd.NDArray) else x, output)
        if isinstance(setup.loss, ProjectingLoss):  # it runs outside the graph, on any size
            target = setup.loss.select(target, host_view(given), few_sizes=False)
        logits = None
        if training:
            loss, parts = loss_of(setup, output, target, check, partial(named_loss, nd))
        else:
            loss, parts, logits = scores_of(setup, output, target, check, partial(named_loss, nd))
        with autograd.pause():
            self.parts = {name: Scalar(_mean(part, loss.context)) for name, part in parts.items()}
        return loss, logits

    def _descend(
        self,
        loss: nd.NDArray,
        counts: Mapping[str, int],
        variables: Collection[str] | None,
        rates: Sequence[float],
    ) -> Scalar:
        """Runs the backward pass, and the update if one is due.

        Args:
            loss: The loss, as autograd has recorded it.
            counts: How many numbers each moving norm has averaged, by the name of its variance.
            variables: The names that the graph's gradients reach. None for an eager step.
            rates: The learning rate of each group.
        """
        binding = self._binding
        assert binding is not None
        require_trained(variables is None or any(binding.used(variables)))
        if 1 in counts.values():
            raise lone_example()
        with binding.moving_norms.corrected(counts):
            loss.backward()
        for statistic in binding.statistics:
            # The backward pass moves it without telling the engine, so a later read could come
            # first. A write waits for that pass, and every read waits for the write.
            statistic *= 1
        loss = loss.detach()
        pairs = binding.pairs()
        used = binding.used(variables)
        peers = self._setup.peers
        if isinstance(peers, MxnetPeers) and self._share:
            grads = [grad for _, grad in pairs.values()]
            losses = [loss, *(part.array for part in self.parts.values())]
            (loss, *parts), used = peers.average(
                self._share, losses, grads, used, binding.statistics
            )
            self.parts = dict(zip(self.parts, map(Scalar, parts), strict=True))
        own = {key: widened(grad) for key, (_, grad) in compress(pairs.items(), used)}
        means, is_due = self._accumulate_gradients(own)
        self._pairs = {key: (pairs[key][0], grad) for key, grad in means.items()}
        self._clipped_by = None
        if is_due:
            if self._setup.clip_norm is not None:
                self._clipped_by = _clip(means.values(), self._setup.clip_norm)
            self._update.apply(self._pairs, rates)
        binding.push()
        return Scalar(loss)


def _clip(grads: Collection[nd.NDArray], most: float) -> nd.NDArray:
    """Scales gradients in place so that their joint norm is at most `most`. Gives the factor."""
    total = nd.concat(*(grad.norm().astype("float32") for grad in grads), dim=0).norm()
    factor = nd.minimum(most / (total + 1e-6), 1)
    for grad in grads:
        grad *= factor.astype(grad.dtype, copy=False)
    return factor


def _mean(part: nd.NDArray | float, context: mx.Context) -> nd.NDArray:
    array = part if isinstance(part, nd.NDArray) else nd.array(np.atleast_1d(part), context)
    return array.astype("float32").mean()


def _scored(loss: nd.NDArray, logits: nd.NDArray | None) -> Scores:
    return float(loss.asscalar()), None if logits is None else logits.asnumpy()
