import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pico_ray.config import build_config
from pico_ray.data.tokens import Windower
from pico_ray.model.batch import Batch
from pico_ray.model.encoders import PackedBert, StockEncoder
from pico_ray.model.heads import add_noise
from pico_ray.model.layers import dropout
from pico_ray.model.loading import load_encoder

TEXTS = ["asthma", "a trial of metformin in people with type 2 diabetes", "usual care", "routine care", ""]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize(("kind", "bf16"), [("bert", False), ("bert", True), ("roberta", False)])
def test_outputs_and_gradients_equal_the_stock_model(make_encoder, kind, bf16, first_only, device):
    folder = make_encoder(kind)
    ours, tokenizer, windower = load_encoder(folder, build_config("pretrain", {"dropout": 0}))
    assert isinstance(ours, PackedBert) == (kind == "bert")
    stock = transformers.AutoModel.from_pretrained(folder).to(device).eval()
    padded = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    expected = stock(**padded).last_hidden_state
    expected = expected[:, 0] if first_only else expected[padded.attention_mask.bool()]
    with torch.autocast(device, torch.bfloat16, enabled=bf16):
        actual = ours.to(device).train()(Batch(windower(TEXTS), torch.device(device)), first_only).float()
    direction = torch.randn_like(expected)
    (expected * direction).sum().backward()
    (actual * direction).sum().backward()

    gradients = [[p.grad for n, p in model.named_parameters() if "pooler" not in n] for model in (ours.model, stock)]
    for mine, theirs in ((actual, expected), *zip(*gradients, strict=True)):
        assert (mine - theirs).norm() <= (0.05 * theirs.norm() + 0.05 if bf16 else 1e-4 * theirs.norm() + 1e-4)


@pytest.mark.parametrize(("kind", "layers"), [("bert", 0), ("bert", 2), ("bert", 4), ("bert", "all"), ("roberta", 0)])
def test_lower_layers_follow_the_last_wherever_the_frozen_part_ends(tokenizer, kind, layers):
    sizes = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2, "intermediate_size": 16}
    shape = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.3, **sizes)
    stock, padded = transformers.AutoModel.from_config(shape).eval(), tokenizer(TEXTS[1], return_tensors="pt")
    hidden = torch.cat(stock(**padded, output_hidden_states=True).hidden_states)
    config = build_config("finetune", {"trainable_layers": layers})
    ours = (PackedBert if kind == "bert" else StockEncoder)(stock, config).eval()
    ours.with_lower, batch = True, Batch(Windower(tokenizer, 64)(TEXTS[1:2]), torch.device("cpu"))
    expected = torch.cat([hidden[6], hidden[1:5].mean(0)], 1)
    torch.testing.assert_close(ours(batch), expected, atol=1e-4, rtol=0)
    ours.freeze()
    torch.testing.assert_close(ours(batch), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["label", "paper", "dense", "cnn"])
def test_a_result_does_not_depend_on_its_batch(make_job, head):
    job = make_job(head=head, window=16)
    job.place(torch.device("cpu"))
    network, examples = job.network.eval(), job.tagger.windower([*TEXTS, "pain " * 40])
    for parameter in network.head.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)

    def logits(group):
        batch = Batch(group, network.device)
        return network.predict(network.encode(batch), batch).logits

    torch.testing.assert_close(logits(examples), torch.cat([logits([e]) for e in examples]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_only_the_top_layers_learn(make_encoder, kind):
    encoder, _, windower = load_encoder(make_encoder(kind), build_config("finetune", {"trainable_layers": 1}))
    encoder.train()(Batch(windower(["pain " * 200]), torch.device("cpu"))).square().sum().backward()
    learning = [name for name, parameter in encoder.named_parameters() if parameter.grad is not None]
    assert learning
    assert all(".layer.1." in name for name in learning)


@given(text=st.text(max_size=300) | st.just("[SEP] pain " * 30), window=st.integers(8, 40))
def test_windows_hold_every_token_once(tokenizer, text, window):
    (example,) = Windower(tokenizer, window)([text], offsets=True)
    whole = tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    assert [token for token in example.ids if token not in (tokenizer.cls_token_id, tokenizer.sep_token_id)] == whole
    assert sum(example.lengths) == len(example.ids) == len(example.offsets)
    assert max(example.lengths) <= window


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_rate_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    values = dropout(torch.ones(999, 401), rate, training=True)
    assert (values == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert values.mean() == pytest.approx(1, abs=0.02)


def test_noise_has_the_stated_length():
    vectors = torch.randn(5, 32) * torch.arange(1, 6)[:, None]
    torch.testing.assert_close((add_noise(vectors, 0.3) - vectors).norm(dim=1), 0.3 * vectors.norm(dim=1))


def test_noise_reaches_artificial_batches_only(make_job):
    job = make_job(head="paper", strategy="li", noise_fraction=1, dropout=0)
    batch = Batch(job.artificial[:4], job.network.device)
    assert job.network(batch) == job.network(batch)
    assert job.network(batch, artificial=True) != job.network(batch)


def test_an_aspect_that_is_not_annotated_stays_out_of_the_loss(make_job):
    job = make_job(head="paper", dropout=0)
    (example,) = job.tagger.windower(["asthma"])
    example.aspects = ["intervention"]
    job.network(Batch([example], job.network.device)).backward()
    assert [bool(output.weight.grad.any()) for output in job.network.head.outputs] == [False, True, False]
