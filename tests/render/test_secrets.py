import json

import pytest

from firstfault.render.secrets import mask
from tests.render import samples

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "q7Zk2" + "Lw9Xb4Tn8Vc1Rm5Hy3Jd6Fs0Pg"
HEX = "3f9a1c7e" * 5


@pytest.mark.parametrize(
    ("line", "secret"),
    [
        ("Invalid user token: {}", "hf_" + RANDOM),
        ("remote: bad credentials {}", "ghp_" + RANDOM),
        ("Incorrect API key provided: {}.", "sk-proj-" + RANDOM),
        ("The key {} does not exist", "AKIA" + "IOSFODNN7EXAMPLE"),
        ("+ export AWS_SECRET_ACCESS_KEY={}", "wJalr/" + RANDOM),
        ("+ export WANDB_API_KEY={}", HEX),
        ("+ wandb login {}", HEX),
        ("wandb.login(key='{}')", HEX),
        ("cmd = ['train.py', '--hub_token', '{}', '--lr', '1']", RANDOM),
        ("train.py --api-key {} --lr 1", RANDOM),
        ("Namespace(lr=0.1, password='{}', seed=1)", "hunter two"),
        ('{{"client_secret": "{}"}}', RANDOM),
        ("MLFLOW_TRACKING_PASSWORD={}", "hunter2"),
        ("cannot reach postgresql://mara:{}@db.internal/runs", "s3cr3t!"),
        ("git clone https://{}@github.com/a/b", RANDOM),
        ("+ sshpass -p {} ssh gpu-7", "hunter2"),
        ("+ docker login -u mara -p {} nvcr.io", "hunter2"),
        ("+ curl -sS -u mara:{} https://a.example", "hunter2"),
        ("NGC_API_KEY     {}", RANDOM),
        ("Authorization: Bearer {}", RANDOM),
        ("403 for https://b.s3.amazonaws.com/k?X-Amz-Signature={}&x=1", HEX),
        ("token {}", "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxIn0.c2ln"),
        ("POST https://hooks.slack.com/services/{}", "T0000/B0000/" + RANDOM),
    ],
)
def test_a_secret_is_masked_wherever_it_stands(line, secret):
    masked = mask(samples.hostile(line.format(secret), "id"))
    assert secret not in json.dumps(masked.to_dict())
    assert masked.notes == (line.format("***"),)
    assert mask(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "Setting pad_token_id to eos_token_id:128001",
        "eos_token='<|endoftext|>', pad_token='[PAD]'",
        "KeyError: 'input_ids'",
        "Missing key: model.layers.10.self_attn.q_proj.weight",
        "store->get('0') got error: wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
        "retrieving ncclUniqueId from [0] via c10d key-value store by key '0'",
        "hub_token=<HUB_TOKEN>, token=None, use_auth_token=True",
        "export HF_TOKEN=$MY_TOKEN",
        "Pass a token with `huggingface-cli login`, or set HF_TOKEN=hf_...",
        "in hf_hub_download_to_cache_dir",
        "Permission denied (publickey,password).",
        "tokens=1048576 tokens_per_second=18234.5",
        "commit 3f9a1c7e3f9a1c7e3f9a1c7e3f9a1c7e3f9a1c7e",
        "Set WANDB_API_KEY environment variable, or HF_TOKEN https://huggingface.co/settings",
        "+ docker login -u mara -p $PASSWORD; mkdir -p logs",
        "--rdzv-endpoint tcp://gpu-7:29500",
    ],
)
def test_the_tokens_and_keys_of_training_stay(line):
    assert mask(samples.hostile(line)).notes == (line,)


def test_a_secret_that_one_line_announces_is_masked_in_the_others():
    assert mask((f"WANDB_API_KEY={HEX}", f"401 for {HEX}")) == ("WANDB_API_KEY=***", "401 for ***")


def test_a_triage_is_masked_too():
    assert RANDOM not in json.dumps(mask(samples.hostile_triage(f"hf_{RANDOM}", "id")).to_dict())
