import pytest

from firstfault.read.log.progress import printed_step


def bar(name, count, total, rest="9.90it/s"):
    return f"\r{name}{100 * count // total:3d}%|██   | {count}/{total} [00:01<00:09, {rest}]"


@pytest.mark.parametrize(
    ("text", "step"),
    [
        ("step 5 loss 0.4 step_time 0.103s\nstep 10 loss 0.5 step_time 0.104s\n", 10),
        ("[rank1]: epoch=2 step=7 global_step=207 loss=1.5", 207),
        ('{"loss": 1.5, "step": 30, "max_step": 900}', 30),
        ("{'train/loss': 1.5, 'train/global_step': 30}", 30),
        ("Epoch [1/3], Step [120/600], Loss: 0.31", 120),
        ("step: 1,200  loss: 3.1  12 ms/step 44", 1200),
        (" iteration      120/    5000 | elapsed time per iteration (ms): 512.3 |", 120),
        ("iter 40: loss 2.1, time 31.2ms", 40),
        ("step 200: train loss 2.1, val loss 2.2", 200),
        ("step 9 loss 1\neval step 3/50\nValidation: iter 4\nEvaluating iter 10/100", 9),
        ("validation loss at iteration 1000 | lm loss value: 2.1", 1000),
        (bar("", 31, 100) + "\n{'loss': 2.1, 'epoch': 0.3}\n", 31),
        (bar("", 50, 100) + "\n" + bar("", 3, 13), 50),
        (bar("", 50, 100) + "\n" + bar("", 3, 400) + "\x1b[A", 50),
        (bar("0: ", 50, 100, "2.10s/it"), 50),
        (bar("Epoch 3: ", 12, 64) + "\n" + bar("Validation DataLoader 0: ", 2, 8), 12),
        (bar("Steps: ", 12, 64, "1.2it/s, lr=1e-5, step_loss=0.1"), 12),
        (bar("Epoch 0: ", 12, 64, "1.2it/s, val_loss=0.3"), 12),
        ("\r77it [00:08,  9.1it/s, loss=0.3]", 77),
        (bar("Loading checkpoint shards: ", 1, 4), None),
        (bar("Map: ", 500, 1000, "900.1 examples/s"), None),
        (bar("Epoch: ", 1, 3), None),
        (bar("Sanity Checking DataLoader 0: ", 1, 2), None),
        ("epoch 3 done, time per step 12, step 0.25s, step: 31 ms", None),
        ("train.py --warmup-step 500 --save_step=20 --max_iter 9\nlr step 1e-3", None),
        ("it 135/260  mse_loss: 0.4", 135),
        ('{"it": 20, "train/loss": 0.4}', 20),
        ("itr 7 loss 0.4", 7),
        ("tried it 3 times, 2.1 s/it=4", None),
        ("", None),
    ],
)
def test_the_last_training_step_is_found(text, step):
    assert printed_step(text.encode()) == step
