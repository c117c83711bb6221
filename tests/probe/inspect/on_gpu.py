"""DDP on the fake GPU: steps behind a slow kernel, a captured step, and then a NaN on rank 1."""

import gpu
import torch
import torch.distributed as dist
from torch import nn

BAD_STEP = 16
device = gpu.device()
dist.init_process_group("nccl", device_id=device)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
good = torch.ones(2, 4, device=device)


def step(module, x):
    optimizer.zero_grad(set_to_none=False)
    module(x).square().mean().backward()
    optimizer.step()


for _ in range(13):  # DDP itself waits in its first steps, to time them
    step(model, good)

# A stream runs in order, so any wait for a later result would outlast this kernel.
gpu.slow_kernel(8000)
kernel_has_ended = torch.cuda.current_stream().record_event().query
for _ in range(2):
    step(model, good)
print("waited" if kernel_has_ended() else "ran ahead", flush=True)
torch.cuda.synchronize()

graph, layer = torch.cuda.CUDAGraph(), nn.Linear(4, 4).to(device)
layer(good)
with torch.cuda.graph(graph):
    layer(good)
graph.replay()

for number in range(15, BAD_STEP + 3):
    step(model, good * (torch.nan if (number, dist.get_rank()) == (BAD_STEP, 1) else 1))
torch.cuda.synchronize()
dist.destroy_process_group()
