"""Stock architectures are wrapped, given LoRA, trained and exported in both formats."""

import pytest

import unifreeze as uf
from support.architectures import ARCHITECTURES, first_output, opened_base, output_of, prepared
from support.methods import need_torch


def trained(model, inputs, targets):
    """LoRA, and one step that moves the outputs far beyond the tolerance of the tests."""
    torch, before = need_torch(), output_of(model, inputs)
    block = uf.recipes.lora(uf.wrap(model, was_loaded=True), targets, rank=2)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 0.02)
    first_output(model(**inputs)).sin().sum().backward()
    optimizer.step()
    assert (output_of(model, inputs) - before).abs().max() > 0.01
    return block


def assert_close(ours, theirs):
    need_torch().testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:::peft", "ignore:.*mel filter", "ignore:LoRA leaves")
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_transformers_and_peft_give_the_outputs_of_the_model(tmp_path, architecture):
    base, whole, adapter = (tmp_path / name for name in ("base", "whole", "adapter"))
    model, peft = opened_base(architecture, base), pytest.importorskip("peft")
    inputs, cls = prepared(architecture, base), type(model)
    targets = uf.kind("conv" if "ResNet" in architecture.name else "linear")
    block = trained(model, inputs, targets)
    expected = output_of(model, inputs)

    block.export(whole)
    reopened, report = cls.from_pretrained(whole, output_loading_info=True)
    assert not any(report.values())
    assert_close(output_of(reopened, prepared(architecture, whole)), expected)
    assert output_of(model, inputs).equal(expected)

    if architecture.refused:
        with pytest.raises(uf.CheckpointError, match=r"\.attention\.\w+_proj.* never calls"):
            block.export(adapter, format="peft")
        assert not adapter.exists()
        model = cls.from_pretrained(base)
        block = trained(model, inputs, targets & ~uf.select(architecture.refused))
        expected = output_of(model, inputs)
    block.export(adapter, format="peft")
    tuned = peft.PeftModel.from_pretrained(cls.from_pretrained(base), adapter)
    assert_close(output_of(tuned, prepared(architecture, adapter)), expected)
    for folder in (whole, adapter):
        need_torch().testing.assert_close(prepared(architecture, folder), inputs, atol=0, rtol=0)
