"""The steps of published multi-GPU runs, rewritten from their descriptions as code for torchrun.

Each function takes a row of its table, and runs in a capture that was given the row's job.
"""

import functools

import torch
import transformers
from h100_steps import LANGUAGE
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel as tp
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_COLUMNS = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
_ROWS = ["self_attn.o_proj", "mlp.down_proj"]


def memory(row):
    """What was measured on an H200, with the other ranks pretended."""
    mesh, style = init_device_mesh("cuda", (row["ranks"],)), row["parallel"]
    kind, auto, settings = LANGUAGE[row["model"]]
    config = transformers.AutoConfig.for_model(kind, **settings | {"tie_word_embeddings": False})
    config.use_cache = False
    with torch.device("meta"):
        dtype = torch.float32 if style.startswith("fsdp") else torch.bfloat16
        net = getattr(transformers, auto).from_config(config, dtype=dtype)
    if row["checkpoint"] == "True":
        net.gradient_checkpointing_enable({"use_reentrant": False})
    blocks = next(each for each in net.modules() if isinstance(each, nn.ModuleList))
    if style.startswith("fsdp"):
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        for part in [*blocks, net]:
            fsdp.fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=style == "fsdp")
    for block in blocks if style == "tensor" else ():
        plan = {name: tp.ColwiseParallel() for name in _COLUMNS} | {
            name: tp.RowwiseParallel() for name in _ROWS
        }
        tp.parallelize_module(block, mesh, plan)
    net.to_empty(device="cuda").train()
    if style == "ddp":
        net = nn.parallel.DistributedDataParallel(net)
        net.register_comm_hook(None, noop_hook)
    groups = {}
    for each in net.parameters():  # One list of tensors may not mix sharded and whole ones.
        groups.setdefault(type(each), []).append(each)
    optimizer = torch.optim.AdamW([{"params": each} for each in groups.values()], fused=True)
    ids = torch.randint(config.vocab_size, (row["batch"], row["size"]), device="cuda")
    return _training(lambda: net(input_ids=ids, labels=ids).loss, optimizer)


def _training(loss, optimizer, accumulates=False, before_update=lambda: None):
    """One pass stands for all. Where there are several, it adds to gradients that exist, as they do."""

    def step():
        loss().backward()
        before_update()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not accumulates)

    return step


class _MptBlock(nn.Module):
    def __init__(self, width, heads, recomputes):
        super().__init__()
        self.heads, self.recomputes = heads, recomputes
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        # Composer recomputes the whole block, and does not stop at the last tensor that backward needs.
        return checkpoint(self._layers, x, use_reentrant=True) if self.recomputes else self._layers(x)

    def _layers(self, x):
        parts = (
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in self.qkv(self.first(x)).chunk(3, 2)
        )
        x = x + self.out(
            functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(functional.gelu(self.up(self.second(x))))


class _Mpt(nn.Module):
    def __init__(self, row):
        super().__init__()
        width, recomputes = row["width"], row["checkpointing"] == "full"
        self.tokens, self.places = nn.Embedding(row["vocab"], width), nn.Embedding(row["seq_len"], width)
        self.blocks = nn.Sequential(
            *(_MptBlock(width, row["heads"], recomputes) for _ in range(row["layers"]))
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, ids):
        x = self.norm(self.blocks(self.tokens(ids) + self.places.weight))
        return functional.cross_entropy(
            functional.linear(x, self.tokens.weight).flatten(0, 1).float(), ids.flatten()
        )


def foundry(row):
    """MPT in FSDP2 with today's attention, where the runs used FSDP1 and a Triton kernel."""
    distributed.init_process_group("nccl")
    with torch.device("meta"):
        net = _Mpt(row)
    policy, reshards = fsdp.MixedPrecisionPolicy(torch.bfloat16), row["sharding"].endswith("FULL_SHARD")
    for block in net.blocks:
        fsdp.fully_shard(block, mp_policy=policy, reshard_after_forward=reshards)
    fsdp.fully_shard(net, mp_policy=policy).to_empty(device="cuda")
    ids = torch.randint(row["vocab"], (row["micro_batch"], row["seq_len"]), device="cuda")
    optimizer = torch.optim.AdamW(net.parameters())
    return _training(
        lambda: net(ids),
        optimizer,
        row["accumulates"],
        lambda: nn.utils.clip_grad_norm_(net.parameters(), 1.0),
    )


def llama(row):
    """Llama in FSDP2, as fms-fsdp and torchtitan train it. The first used FSDP1, and reduced in bfloat16."""
    hybrid, titan = "HYBRID" in row["sharding"], row["sharding"] == "fsdp2"
    shape = (row["gpus"] // 8, 8) if hybrid else (row["gpus"],)
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    config = transformers.LlamaConfig(
        hidden_size=row["width"], intermediate_size=row["ffn"], num_hidden_layers=row["layers"],
        num_attention_heads=row["heads"], num_key_value_heads=row["kv_heads"], vocab_size=row["vocab"],
        max_position_embeddings=row["seq_len"], use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        net = transformers.LlamaForCausalLM(config)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32 if titan else None)
    for at, block in enumerate(net.model.layers):
        if row["compile"] == 1:
            block.forward = torch.compile(block.forward)
        if row["checkpointing"] == "full" or (row["checkpointing"] == "selective_layer" and at % 2):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        fsdp.fully_shard(block, mesh=mesh, mp_policy=policy)
    fsdp.fully_shard(net, mesh=mesh, mp_policy=policy).to_empty(device="cuda").train()
    ids = torch.randint(row["vocab"], (row["micro_batch"], row["seq_len"]), device="cuda")
    return _training(
        lambda: net(input_ids=ids, labels=ids).loss,
        torch.optim.AdamW(net.parameters()),
        before_update=lambda: nn.utils.clip_grad_norm_(net.parameters(), 1.0),
    )


class _Summed(torch.autograd.Function):
    """Megatron's two operators: a sum over the tensor-parallel group, of the value or of its gradient."""

    @staticmethod
    def forward(context, x, group, in_forward):
        context.group, context.in_forward = group, in_forward
        if in_forward:
            distributed.all_reduce(x, group=group)
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        if not context.in_forward:
            distributed.all_reduce(gradient, group=context.group)
        return gradient, None, None


def _softmax_dropout(scores):
    return functional.dropout(scores.softmax(-1), 0.1)


def _dropout_add(x, change):
    return x + functional.dropout(change, 0.1)


class _MegatronBlock(nn.Module):
    def __init__(self, width, heads, group):
        super().__init__()
        self.group, self.heads, share = group, heads // group.size(), width // group.size()
        self.softmax, self.add = torch.compile(_softmax_dropout), torch.compile(_dropout_add)
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * share), nn.Linear(share, width)
        self.up, self.down = nn.Linear(width, 4 * share), nn.Linear(4 * share, width)

    def forward(self, x):
        """`x` is sequence first. The compiled functions stand for Megatron's fused kernels."""
        mixed = self.qkv(_Summed.apply(self.first(x), self.group, False))
        query, key, value = (
            each.transpose(0, 1) for each in mixed.view(len(x), x.shape[1] * self.heads, -1).chunk(3, 2)
        )
        weights = self.softmax(torch.bmm(query, key.transpose(1, 2)))
        x = self._add(x, self.out(torch.bmm(weights, value).transpose(0, 1).reshape(*x.shape[:2], -1)))
        return self._add(
            x, self.down(functional.gelu(self.up(_Summed.apply(self.second(x), self.group, False))))
        )

    def _add(self, x, partial):
        return self.add(x, _Summed.apply(partial, self.group, True))


def vtrain(row):
    """Megatron's GPT in float16: every block recomputed, and one flat buffer reduced and updated."""
    mesh = init_device_mesh("cuda", (row["dp"], row["tp"]))
    replicas, group, width = mesh.get_group(0), mesh.get_group(1), row["width"]
    with torch.device("cuda"):
        tokens, norm = nn.Embedding(-(-row["vocab"] // (128 * row["tp"])) * 128, width), nn.LayerNorm(width)
        blocks = nn.ModuleList(_MegatronBlock(width, row["heads"], group) for _ in range(row["layers"]))
        ids = torch.randint(tokens.num_embeddings, (row["seq_len"], row["micro_batch"]))
    weights = list(nn.ModuleList([tokens, blocks, norm]).half().parameters())
    sizes = [each.numel() for each in weights]
    values = torch.zeros(sum(sizes), dtype=torch.float16, device="cuda")
    gradients, master = torch.zeros_like(values), values.float()
    for weight, gradient in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = gradient.view_as(weight)

    def loss():
        x = functional.dropout(_Summed.apply(tokens(ids), group, True), 0.1)
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=True)
        logits = functional.linear(_Summed.apply(norm(x), group, False), tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())

    def reduce_and_clip():
        distributed.all_reduce(gradients.div_(row["dp"]), group=replicas)
        master.grad = gradients.float()
        gradients.zero_()
        nn.utils.clip_grad_norm_(master, 1.0)

    optimizer = torch.optim.AdamW([master], fused=True)
    optimizer.register_step_post_hook(lambda *_: values.copy_(master))
    return _training(loss, optimizer, before_update=reduce_and_clip)


def pollux(row):
    """BERT-base for SQuAD in float32 under DDP, with the attention and the optimizer's loop of 2020."""
    distributed.init_process_group("nccl")
    config = transformers.BertConfig(attn_implementation="eager")
    net = nn.parallel.DistributedDataParallel(transformers.BertForQuestionAnswering(config).cuda())
    ids = torch.randint(config.vocab_size, (row["micro_batch"], row["seq_len"]), device="cuda")
    ends = torch.zeros(row["micro_batch"], dtype=torch.int64, device="cuda")
    optimizer = torch.optim.AdamW(net.parameters(), foreach=False)
    return _training(lambda: net(ids, start_positions=ends, end_positions=ends).loss, optimizer)
