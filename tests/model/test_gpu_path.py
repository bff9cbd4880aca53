"""The CUDA path. Without a GPU it is checked on the CPU, and on the meta device, which has no values."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pico_ray.model import layers
from pico_ray.model.batch import Batch, Segments
from pico_ray.model.layers import Compiled, Layer, after_attention, attend
from pico_ray.training.engines import Engine
from pico_ray.training.stream import Step

LENGTHS = [5, 64, 2, 2, 33]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def labelled(job, *texts):
    examples = job.tagger.windower(texts)
    for example in examples:
        example.labels, example.aspects = [0, 2], ["population"]
    return examples


@pytest.fixture(scope="module")
def stock_layers(make_job):
    return make_job(trainable_layers="all").network.encoder.model.encoder.layer


def test_one_graph_serves_every_layer_and_number_of_tokens(stock_layers):
    graphs = []
    torch._dynamo.reset()
    finish = Compiled(lambda graph, _: graphs.append(graph) or graph.forward)
    for tokens in (32, 7, 64, 300):
        for stock in stock_layers:
            inputs = (Layer.of(stock, 1e-12), *(torch.randn(tokens, 32, requires_grad=True) for _ in range(2)), 0.0)
            torch.testing.assert_close(finish(*inputs), after_attention(*inputs))
    assert len(graphs) == 1


def test_a_layer_runs_where_it_cannot_be_compiled(stock_layers):
    def no_compiler(graph, inputs):
        raise RuntimeError("no C compiler")

    torch._dynamo.reset()
    inputs = (Layer.of(stock_layers[0], 1e-12), torch.randn(5, 32), torch.randn(5, 32), 0.0)
    with pytest.warns(UserWarning, match="goes on without"):
        assert torch.equal(Compiled(no_compiler)(*inputs), after_attention(*inputs))


@pytest.mark.parametrize(
    ("flash", "dtype", "rate", "kernel"),
    [
        (True, torch.bfloat16, 0.1, "flash"),
        (True, torch.float32, 0.0, "efficient"),
        (False, torch.float16, 0.0, "efficient"),
    ],
)
def test_attention_is_one_call_of_a_kernel_that_the_card_has(flash, dtype, rate, kernel, monkeypatch):
    monkeypatch.setattr(layers, "has_flash_attention", lambda device: flash)
    projected, calls = torch.empty(sum(LENGTHS), 3, 4, 8, dtype=dtype, device="meta", requires_grad=True), []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    with Record():
        mixed = attend(projected, Segments(LENGTHS, projected.device), rate)
        mixed.sum().backward()
    assert mixed.shape == (sum(LENGTHS), 4, 8)
    assert [call for call in calls if "attention" in call] == [f"_{kernel}_attention_{w}ward" for w in ("for", "back")]


@pytest.mark.parametrize("head", ["label", "paper"])
def test_the_loss_and_its_gradients_read_no_value_on_the_host(make_job, head, monkeypatch):
    job = make_job(head=head, trainable_layers="all", dropout=0.1)
    monkeypatch.setattr(job.network, "autocast", torch.enable_grad)  # The meta device has no autocast.
    network = job.network.to("meta").train()
    network(Batch(labelled(job, "asthma", "pain " * 100), network.device)).backward()
    assert all(parameter.grad is not None for _, parameter in network.learning_parameters())


@needs_gpu
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_on_a_gpu_equals_that_on_a_cpu(dtype, flash, monkeypatch):
    if not flash:
        monkeypatch.setattr(layers, "has_flash_attention", lambda device: False)
    values, results = torch.randn(sum(LENGTHS), 3, 4, 32), []
    for projected in (values.to("cuda", dtype).requires_grad_(), values.requires_grad_()):
        mixed = attend(projected, Segments(LENGTHS, projected.device), 0.0)
        mixed.square().sum().backward()
        results.append([mixed.float().cpu(), projected.grad.float().cpu()])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.02)


@needs_gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_step_on_a_gpu_neither_waits_nor_compiles_again(make_job, precision):
    job = make_job(trainable_layers="all", precision=precision)
    job.place(torch.device("cuda"))
    engine = Engine(job.network)
    steps = [Step([labelled(job, "asthma", "pain " * words)], 2, False, 1) for words in (100, 120, 150, 170)]
    first = engine.update(steps[0], 1.0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            losses = [engine.update(step, 1.0) for step in steps * 3]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-4] < first
