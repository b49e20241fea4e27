"""`Block.load_weights`: the formats as their own libraries write them, names, and state."""

import argparse
import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import unifreeze as uf
from support import conv_spec, images, values, vectors
from support.files import bits, mlp, output_of, some_engine, state
from unifreeze import nn


def write_safetensors(arrays, folder):
    save_file(arrays, folder / "w.safetensors")
    return folder / "w.safetensors"


def write_shards(arrays, folder):
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(arrays)}
    for shard in set(homes.values()):
        save_file({n: a for n, a in arrays.items() if homes[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def write_npz(arrays, folder):
    np.savez_compressed(folder / "w.npz", **{n: np.asfortranarray(a) for n, a in arrays.items()})
    return folder / "w.npz"


def write_torch(arrays, folder, **options):
    torch = pytest.importorskip("torch")
    tensors = {
        name: torch.tensor(array.astype("float32")).to(getattr(torch, array.dtype.name))
        for name, array in arrays.items()
    }
    torch.save(tensors, folder / "w.pt", **options)
    return folder / "w.pt"


def write_old_torch(arrays, folder):
    return write_torch(arrays, folder, _use_new_zipfile_serialization=False)


def mxnet():
    pytest.importorskip("unifreeze_mxnet", exc_type=ImportError)
    return pytest.importorskip("mxnet")


def write_params(arrays, folder):
    mx = mxnet()

    def convert(array):
        if array.dtype == ml_dtypes.bfloat16:
            wide = mx.nd.array(array.astype("float32"))
            return mx.nd.amp_cast(wide, dtype=np.dtype([("bfloat16", np.uint16)]))
        return mx.nd.array(array, dtype=array.dtype)

    mx.nd.save(str(folder / "w.params"), {name: convert(a) for name, a in arrays.items()})
    return folder / "w.params"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "write",
    [write_safetensors, write_shards, write_npz, write_torch, write_old_torch, write_params],
)
def test_every_format_loads_in_every_width(uf_engine, tmp_path, write, dtype):
    arrays = {path: a.astype(dtype) for path, a in values(mlp(uf_engine, seed=1)).items()}
    net = mlp(uf_engine)
    report = net.load_weights(write(arrays, tmp_path))
    assert report.loaded == list(arrays)
    np.testing.assert_equal(values(net), {p: a.astype("float32") for p, a in arrays.items()})
    assert net.was_loaded and not any(net.get_trainable().values())


@pytest.mark.parametrize("write", [write_npz, write_torch, write_old_torch, write_params])
def test_bfloat16_is_read_in_a_process_that_has_imported_nothing_else(tmp_path, write):
    path = write({"w": np.array([1.5, -2], "bfloat16")}, tmp_path)
    code = """import pathlib, sys
from unifreeze._checkpoint._weights import Weights
array = Weights(pathlib.Path(sys.argv[1])).read("w")
print(array.dtype, array.tolist())"""
    assert output_of(code, path) == "bfloat16 [1.5, -2.0]\n"


def test_a_torch_models_bfloat16_is_read_in_a_process_that_has_imported_nothing_else():
    pytest.importorskip("torch")
    code = """import torch, unifreeze as uf
print(uf.wrap(torch.nn.LayerNorm(2).bfloat16())["weight"].numpy().dtype)"""
    assert output_of(code) == "bfloat16\n"


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize(("nest", "prefix"), [("state_dict", "module."), ("model", "_orig_mod.")])
def test_a_training_scripts_checkpoint_loads(tmp_path, nest, prefix, protocol, zipped):
    torch = pytest.importorskip("torch")
    source = uf.build(conv_spec(), engine="torch", seed=1)
    optimizer = torch.optim.Adam(source.native.parameters())
    source.native(torch.tensor(images()[0])).sum().backward()
    optimizer.step()
    saved = {
        nest: source.native.to(memory_format=torch.channels_last).state_dict(prefix=prefix),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, data=tmp_path, tags={"a"}),
        "best": np.float64(0.5),
        "history": np.arange(3),
    }
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    torch.save(saved, tmp_path / "last.pth", **options)
    net = uf.build(conv_spec(), engine="torch")
    net.load_weights(tmp_path / "last.pth")
    assert bits(net) == bits(source)


def test_views_of_one_storage_load_as_torch_reads_them(tmp_path):
    torch = pytest.importorskip("torch")
    flat = torch.arange(100.0)
    views = {"weight": flat[10:90:2].reshape(5, 8).T, "bias": torch.nn.Parameter(flat[7].expand(8))}
    torch.save(views, tmp_path / "views.bin")
    net = uf.build(nn.Linear(5, 8), engine="torch")
    net.load_weights(tmp_path / "views.bin")
    np.testing.assert_equal(values(net), {n: v.detach().numpy() for n, v in views.items()})


@pytest.mark.filterwarnings("ignore:Cannot decide type")  # MXNet, on every import of a graph
@pytest.mark.parametrize("exported", [False, True])
def test_gluon_files_load_into_a_gluon_model_that_has_not_run(tmp_path, exported):
    mx = mxnet()

    def make():
        model, layers = mx.gluon.nn.HybridSequential(), mx.gluon.nn
        with model.name_scope():
            model.add(layers.Dense(4), layers.BatchNorm(), layers.Dense(2))
        model.initialize()
        return model

    source, model, x = make(), make(), mx.nd.array(vectors()[0])
    source.hybridize()
    source(x)
    source.export(str(tmp_path / "net"))
    path = tmp_path / "net-0000.params"
    if exported:
        graph = mx.gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), ["data"], str(path))
        next(iter(graph.collect_params().values())).data()[:] = 0
        uf.wrap(graph).load_weights(path)
        np.testing.assert_allclose(graph(x).asnumpy(), source(x).asnumpy(), atol=1e-6)
    else:
        source.save_parameters(str(path))
    uf.wrap(model).load_weights(path)
    np.testing.assert_allclose(model(x).asnumpy(), source(x).asnumpy(), atol=1e-6)
    assert {p.grad_req for p in model.collect_params().values()} == {"null"}


def test_gluon_names_of_norms_load_on_every_engine(uf_engine, tmp_path):
    names = ("gamma", "beta", "running_mean", "running_var")
    arrays = {name: np.full(3, index + 2, "float32") for index, name in enumerate(names)}
    net = uf.build(nn.BatchNorm1d(3), engine=uf_engine)
    net.load_weights(write_npz(arrays, tmp_path))
    assert [net[name].numpy()[0] for name in ("weight", "bias", "running_var")] == [2, 3, 5]
    assert net.was_loaded and all(p.frozen for p in net.parameters())


def test_what_fits_is_frozen_and_the_rest_trains(uf_engine, tmp_path):
    def spec(width, **more):
        return nn.Sequential(
            a=nn.Linear(5, 8), b=nn.Linear(8, width), n=nn.BatchNorm1d(width), **more
        )

    source = uf.build(spec(4, old=nn.Linear(4, 2, bias=False)), engine=uf_engine, seed=1)
    source.save(tmp_path / "w.safetensors")
    net = uf.build(spec(6, new=nn.Linear(6, 2, bias=False)), engine=uf_engine)
    before = bits(net), state(net)
    with pytest.raises(uf.CheckpointError, match=r"new\.weight.*old\.weight.*\(4, 8\).*strict="):
        net.load_weights(tmp_path / "w.safetensors")
    assert (bits(net), state(net)) == before
    report = net.load_weights(tmp_path / "w.safetensors", strict=False)
    assert report.loaded == ["a.weight", "a.bias"]
    assert (report.missing, report.unexpected) == (["new.weight"], ["old.weight"])
    assert report.mismatched == [p.path for p in net.parameters("b", "n")]
    assert [p.path for p in net.parameters() if p.frozen] == report.loaded
    assert bits(net) == before[0] | bits(source["a"])
    assert net["a"].was_loaded and not net.was_loaded


def test_rename_maps_whole_prefixes_and_errors_suggest_it(tmp_path):
    engine = some_engine()
    old = uf.build(nn.Sequential(l1=nn.Linear(2, 2), l10=nn.Linear(2, 2)), engine=engine)
    path = write_npz({f"module.{k}": v for k, v in values(old).items()}, tmp_path)
    net = uf.build(nn.Sequential(first=nn.Linear(2, 2), l10=nn.Linear(2, 2)), engine=engine, seed=1)
    with pytest.raises(uf.CheckpointError, match=r'rename={"module\.l1": "first"}'):
        net.load_weights(path)
    with pytest.raises(uf.CheckpointError, match='starts with "l2"'):
        net.load_weights(path, rename={"l2": "first"})
    with pytest.raises(uf.CheckpointError, match="would both load into"):
        net.load_weights(path, rename={"l1": "first", "l10": "first"})
    with pytest.warns(UserWarning, match="Nothing in"):
        assert net["first"].load_weights(path, strict=False).loaded == []
    for rename in ({"l1": "first"}, {"module.l1.": "first."}):
        net.load_weights(path, rename=rename)
        np.testing.assert_equal(list(values(net).values()), list(values(old).values()))
    assert (
        len(uf.build(nn.Sequential(base=old)).load_weights(path, rename={"": "base"}).loaded) == 4
    )


def test_reloading_the_best_weights_keeps_choices_and_the_head_training(uf_engine, tmp_path):
    net = mlp(uf_engine).freeze("a")
    trainer = uf.Trainer(net, optimizer=uf.optim.SGD(lr=0.1))
    trainer.step(*vectors())
    net.save(tmp_path / "best.safetensors")
    best, flags = bits(net), net.get_trainable()
    trainer.step(*vectors())
    second = bits(net)
    for trainable in (False, True):
        net.load_weights(tmp_path / "best.safetensors", trainable=trainable)
        assert (bits(net), net.get_trainable()) == (best, flags)
        trainer.step(*vectors())
        assert bits(net) == second != best


def test_numbers_that_would_be_spoilt_are_refused(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2))).half()
    net, ones = uf.wrap(model), np.ones((2, 2), "float32")

    def refused(second, words):
        before = bits(net)
        with pytest.raises(uf.CheckpointError, match=words):
            net.load_weights(write_npz({"0.weight": ones, "1.weight": second}, tmp_path))
        assert bits(net) == before

    refused(ones * 1e6, "too large")
    refused(ones.astype("int8"), "int8")
    model[1].weight = model[0].weight
    refused(ones * 2, "tied in the model")


def test_a_stock_model_loads_from_its_own_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    source, model = (transformers.BertForMaskedLM(config) for _ in range(2))
    source.save_pretrained(tmp_path, max_shard_size="5KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    net = uf.wrap(model)
    net.load_weights(tmp_path)
    assert bits(net) == bits(uf.wrap(source)) and net.was_loaded
