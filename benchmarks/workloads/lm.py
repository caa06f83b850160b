"""What the `lm_*` workloads share: a language model from a config, and random tokens.

The first argument names the model. With Adam, `gpt2` has 1.4 GiB of state, `llama` 0.5 GiB and
`mini` 60 MiB.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import progress

_LLAMA = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 8,
}
# A config, and the rows and tokens of one rank's batch.
MODELS = {
    "gpt2": (GPT2Config(), 1, 32),
    "mini": (GPT2Config(vocab_size=8192, n_positions=128, n_embd=256, n_layer=4, n_head=4), 2, 128),
    "llama": (LlamaConfig(**_LLAMA, num_attention_heads=8), 1, 64),
}
CONFIG, BATCH, LENGTH = MODELS[sys.argv[1]]


def build():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(CONFIG), torch.randint(
        CONFIG.vocab_size, (4096, LENGTH)
    )


def remaining_batches(checkpoint, texts):
    while checkpoint.steps < progress.STEPS:
        for indices in checkpoint.batches(len(texts), BATCH * torch.distributed.get_world_size()):
            yield texts[indices]
            if checkpoint.steps == progress.STEPS:
                return
