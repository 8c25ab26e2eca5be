"""A 70B Llama under FSDP2, to see what a large estimate costs.

time torchgauge estimate benchmarks/parallel_70b.py --device h100-sxm --ranks 512
"""

import torch
import transformers
from torch import distributed
from torch.distributed import fsdp

import torchgauge as tg


@tg.workload(sweep={"layers": [80]})
def train(layers):
    distributed.init_process_group("nccl")
    config = transformers.LlamaConfig(
        hidden_size=8192, intermediate_size=28672, num_hidden_layers=layers, num_attention_heads=64,
        num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        net = transformers.LlamaForCausalLM(config)
    net.gradient_checkpointing_enable({"use_reentrant": False})
    for part in [*net.model.layers, net]:
        fsdp.fully_shard(part, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(net.to_empty(device="cuda").train().parameters())
    ids = torch.randint(config.vocab_size, (1, 8192), device="cuda")

    def step():
        net(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return tg.Step(step, items=ids.numel())
