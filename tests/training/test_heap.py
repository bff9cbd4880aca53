"""A worker's memory over many steps. It takes a process of its own, since the heap is the whole process's."""

import json
import platform
import subprocess
import sys

import pytest

STEPS = """
import random, sys, psutil, torch, transformers
from pico_ray.config import build_config
from pico_ray.data.tokens import Windower
from pico_ray.model.encoders import PackedBert
from pico_ray.model.network import Network
from pico_ray.runtime.hardware import keep_freed_memory
from pico_ray.training.engines import Engine
from pico_ray.training.stream import Step

keep_freed_memory()
torch.set_num_threads(1)
config, draw = build_config("pretrain", {"precision": "fp32"}), random.Random(0)
shape = transformers.BertConfig(
    vocab_size=500, hidden_size=16, num_hidden_layers=3, num_attention_heads=1, intermediate_size=1024
)
engine = Engine(Network(PackedBert(transformers.BertModel(shape), config), {"mesh": 5}, config))
windower, resident = Windower(transformers.AutoTokenizer.from_pretrained(sys.argv[1]), 64), []
for _ in range(200):
    examples = windower(["a " * draw.randint(100, 200) for _ in range(8)])
    for example in examples:
        example.labels, example.aspects = [1], ["mesh"]
    engine.update(Step([examples], len(examples), False, 1), 0.1)
    resident.append(psutil.Process().memory_info().rss // 2**20)
print(resident)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the gaps are in glibc's heap")
def test_memory_does_not_grow_as_the_shapes_of_batches_change(encoder):
    megabytes = json.loads(subprocess.check_output([sys.executable, "-c", STEPS, encoder]))
    assert megabytes[-1] - megabytes[40] < 40
