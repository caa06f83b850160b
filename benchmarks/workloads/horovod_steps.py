import horovod.torch as hvd
import torch

from step_log import repeat

hvd.init()
model = torch.nn.Linear(64, 10)
optimizer = torch.optim.AdamW(model.parameters())
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())


@repeat
def step():
    optimizer.zero_grad()
    model(torch.randn(256, 64)).square().mean().backward()
    optimizer.step()
    return hvd.rank()
