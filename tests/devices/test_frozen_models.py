"""Loops with a frozen model beside the one that trains hit, and equal the plain loop."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

import unifreeze as uf

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from torch import nn  # noqa: E402

from perf import on_device, towers  # noqa: E402

pytestmark = pytest.mark.parametrize("uf_engine", ["torch"], indirect=True)
EPOCHS = 3


def tiny(what, device):
    torch.manual_seed(0)
    return on_device.task_named(what, on_device.TINY, device)


def with_adapters_off(device):
    task = tiny("dpo", device)
    model = task.served
    block = uf.recipes.lora(uf.wrap(model), ["*.q_proj", "*.v_proj"], rank=2)

    def loss(batch):
        with torch.no_grad(), uf.recipes.adapters_off(block):
            before = towers.log_likelihoods(model, batch)
        chosen, rejected = (towers.log_likelihoods(model, batch) - before).chunk(2)
        return -nn.functional.logsigmoid(chosen - rejected).mean()

    return replace(task, trained=model, loss=loss)


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.GroupNorm(2, 4), nn.SiLU())
        self.moments = nn.Conv2d(4, 4, 1)

    def forward(self, images):
        mean, log_variance = self.moments(self.encoder(images)).chunk(2, 1)
        return mean + (log_variance / 2).exp() * torch.randn_like(mean)


def with_encoders(device):
    text = tiny("distil", device).served["teacher"].bert
    vae, denoiser = Vae().requires_grad_(False).to(device), nn.Linear(8, 18).to(device)
    images, captions = torch.randn(8, 3, 8, 8), torch.randint(200, (8, 5))

    def batches(epoch):
        for rows in towers.shuffled(8, 4, epoch):
            yield {"images": images[rows], "captions": captions[rows]}

    def loss(batch):
        guess = denoiser(text(batch["captions"]).last_hidden_state.mean(1))
        return nn.functional.mse_loss(guess, vae(batch["images"]).flatten(1))

    return towers.Task(nn.ModuleList([vae, text]), denoiser, batches, loss, repeated=16)


def trained(task, device, cache=None):
    optimizer = torch.optim.SGD(task.trained.parameters(), 0.1)
    options = {"cache": cache, "skip_padding": task.skip_padding}
    with nullcontext() if cache is None else uf.fast(uf.wrap(task.served), **options):
        for epoch in range(EPOCHS):
            for batch in task.batches(epoch):
                optimizer.zero_grad()
                task.loss(towers.moved(batch, device)).backward()
                optimizer.step()
    return task.trained.state_dict()


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        pytest.param(lambda device: tiny("distil", device), 1, id="teacher"),
        pytest.param(lambda device: tiny("dpo", device), 1, id="reference"),
        pytest.param(with_adapters_off, 2, id="adapters_off"),
        pytest.param(with_encoders, 1, id="encoders"),
    ],
)
def test_each_example_is_computed_once_and_the_result_is_the_plain_loops(uf_device, make, calls):
    expected = trained(make(uf_device), uf_device)
    task, cache = make(uf_device), uf.Cache()
    torch.testing.assert_close(trained(task, uf_device, cache), expected, rtol=1e-4, atol=1e-5)
    assert cache.misses == calls * task.repeated
    assert cache.hits == (EPOCHS - 1) * cache.misses


def test_a_reference_costs_its_output_layer_and_stores_its_hidden_states(uf_device):
    cost = towers.ReferenceCost.of(tiny("dpo", uf_device))
    assert not cost.faults()
    assert cost.stored >= cost.hidden_states and cost.flops[2] > 0
