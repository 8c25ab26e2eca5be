"""How long `torchgauge estimate` takes on large steps, and how much memory all its processes use."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

import torchgauge as tg


@tg.workload(sweep={"task": ["train", "compiled", "generate"]})
def llama_8b(task):
    import torch
    import transformers

    config = transformers.LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8)
    net = transformers.LlamaForCausalLM(config).to("cuda")
    optimizer, ids = torch.optim.AdamW(net.parameters()), torch.randint(32000, (1, 2048), device="cuda")
    if task == "generate":
        return lambda: net.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4096)
    call = torch.compile(net) if task == "compiled" else net

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = call(ids, labels=ids, attention_mask=torch.ones_like(ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def measure(*arguments):
    """Wall seconds, and the peak of all processes' resident memory, shared pages counted twice."""
    command = [sys.executable, "-m", "torchgauge", "estimate", *arguments, "--device", "h100-sxm,b200"]
    began, most = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(each.memory_info().rss for each in (process, *process.children(True))))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return f"{time.monotonic() - began:.1f} s, {most / 1e9:.2f} GB"


if __name__ == "__main__":
    print("gpt study, full size, both variants:", measure("gpt", "--preset", "full"))
    print("Llama 8B, a training step:", measure(__file__, "--set", "task=train"))
    print("Llama 8B, a compiled training step:", measure(__file__, "--set", "task=compiled"))
    print("Llama 8B, generating 4,096 tokens:", measure(__file__, "--set", "task=generate"))
