import random
import string

import pytest

from firstfault.compare.profile import steady
from firstfault.compare.settings import settings_in


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Num examples = 1,000", {"Num examples": "1,000"}),
        ("micro_batch_size ................ 4", {"micro_batch_size": "4"}),
        ('"zero_stage": 3,', {"zero_stage": "3"}),
        ("Namespace(lr=0.000125, betas=(0.9, 0.95), arch='vit b')", {"lr": "0.000125", "betas": "(0.9, 0.95)", "arch": "vit b"}),
        ("python train.py --workers 8 --amp --crop=224", {"--workers": "8", "--crop": "224"}),
        ("seed=42 nproc_per_node=8", {"seed": "42", "nproc_per_node": "8"}),
        ("seed=1837462910 master_port=29511 run_name=calm-river output_dir=out/a", {}),
        ("Note: this may take a while", {}),
        ("val_loss=0.5, bleu=31.27, warmup=3.2s", {}),
        ("api_key=abc, password=hunter2, hf_token=x, eos_token_id=2, cookie=Zq8wLmN3pRt7vXy2Bc5dKe", {}),
    ],
)  # fmt: skip
def test_settings_in_a_line(line, expected):
    assert {name: value for name, value, _ in settings_in(line)} == expected


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("/tmp/tmpab3x_9kq/data", "/tmp/tmpzz81mmqa/data", True),
        ("runs/Mar04_11-10-00_gpu-1", "runs/Apr19_01-00-59_gpu-2", True),
        ("outputs/2026-03-04/11-10-00", "outputs/2026-04-19/01-00-59", True),
        ("tcp://10.0.0.7:29500", "tcp://10.0.3.9:41022", True),
        ("ckpt/482113/last", "ckpt/482990/last", True),
        ("<Sampler at 0x7f3a10>", "<Sampler at 0x7fbb90>", True),
        ("llama-7b", "llama-13b", False),
        ("data/v2", "data/v3", False),
        ("100000", "200000", False),
    ],
)
def test_values_that_differ_only_in_what_always_does(one, other, is_same):
    hosts = {"gpu-1", "gpu-2"}
    assert (steady(one, hosts) == steady(other, hosts)) is is_same


def test_any_line_gives_only_pieces_of_itself():
    rng = random.Random(0)
    pieces = [*string.punctuation, *"  == ::", "lr", "batch size", "3e-4", "12", "--x", "....", "é"]
    for _ in range(3000):
        line = "".join(rng.choices(pieces, k=rng.randint(0, 20)))
        assert all(
            name in text and value in text and text in line
            for name, value, text in settings_in(line)
        )
