import copy
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import pico_ray
from pico_ray.config import build_config
from pico_ray.data.examples import example_records
from pico_ray.data.tokens import Windower
from pico_ray.model import int8
from pico_ray.model.batch import Batch
from pico_ray.model.encoders import PackedBert
from pico_ray.model.int8 import Int8Linear, int8_pays
from pico_ray.model.loading import load_encoder
from pico_ray.runtime.hardware import parallel_map

CPU = torch.device("cpu")
TEXTS = ["", "asthma", *(record["abstract"] for record in example_records(30, 2))]
needs_int8 = pytest.mark.skipif(not int8_pays(256, CPU), reason="not an x86 CPU with AVX2")


@pytest.fixture(scope="module")
def encode(tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 64}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
    encoders = {name: PackedBert(model, build_config("finetune", {"precision": name})) for name in ("auto", "fp32")}
    windower = Windower(tokenizer, 64)

    def run(texts, precision="auto", change=lambda encoder: encoder):
        return change(encoders[precision])(Batch(windower(texts), CPU))

    return run


@needs_int8
def test_products_survive_outliers_constant_rows_and_the_largest_sums():
    torch.manual_seed(0)
    weight, bias, rows = torch.randn(48, 256), torch.randn(48), torch.randn(21, 256)
    weight[0], weight[1], weight[2] = 1, -1, 0
    rows[0], rows[1, 1:], rows[2, 7] = 3, 9, 1e4
    expected = rows @ weight.T + bias
    errors = (Int8Linear(weight, bias)(rows) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 0.05


@needs_int8
@pytest.mark.parametrize("bf16", [False, True])
def test_frozen_layers_are_rounded_unless_fp32_is_asked_for(encode, bf16):
    exact = encode(TEXTS[:4], "fp32")
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        rounded = encode(TEXTS[:4])
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.02


@needs_int8
def test_rounded_vectors_depend_on_neither_batch_nor_thread_nor_copy(encode):
    together = encode(TEXTS)
    torch.set_num_threads(2)
    try:
        apart = parallel_map(lambda text: encode([text]), TEXTS, CPU)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert torch.equal(together, torch.cat(apart))
    assert torch.equal(together, encode(TEXTS, change=copy.deepcopy))


@needs_int8
def test_a_tagger_that_has_tagged_saves_its_exact_weights(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_NARROWEST", 1)
    tagger = pico_ray.load(trained, "cpu")
    tags = tagger.tag(TEXTS[:4])
    assert tagger.network.encoder.int8
    tagger.save(tmp_path / "copy")
    stock = (transformers.AutoModel.from_pretrained(folder).state_dict() for folder in (trained, tmp_path / "copy"))
    torch.testing.assert_close(*stock, rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "copy").tokenize("Asthma") == ["asthma"]
    assert pico_ray.load(tmp_path / "copy", "cpu").tag(TEXTS[:4]) == tags


def test_tagging_does_without_transformers(trained):
    code = "import sys, pico_ray; pico_ray.load(sys.argv[1]).tag(['pain']); assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, trained], check=True)


def test_a_stored_encoder_that_lacks_a_weight_is_refused(trained, tmp_path):
    pico_ray.load(trained, "cpu").save(tmp_path / "copy")
    weights = load_file(trained / "model.safetensors")
    del weights["encoder.layer.1.output.dense.bias"]
    save_file(weights, tmp_path / "copy" / "model.safetensors")
    with pytest.raises(pico_ray.UserError, match=r"has no encoder\.layer\.1\.output\.dense\.bias"):
        load_encoder(str(tmp_path / "copy"), build_config("finetune", {}))
