"""What one would use in place of twinmem. Each library is imported only when its turn comes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from contenders import LR, MAX_GRAD_NORM, Contender, one_rank, train_step
from harness import Result, cap

#: The default of PyTorch's AdamW and of twinmem's.
WEIGHT_DECAY = 0.01


def fsdp2(
    model: nn.Module, limit_bytes: int | None, _micro_batches: int, release: bool
) -> Contender:
    """fp32 parameters on the host, bf16 compute, and fused AdamW on the CPU."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    one_rank()
    for weight in model.parameters():
        weight.data = weight.data.float()
    shard = functools.partial(
        fully_shard,
        mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        offload_policy=CPUOffloadPolicy(),
        # Where the bf16 weights fit, keeping them for backward saves a second upload.
        reshard_after_forward=release,
    )
    for layer in model.get_submodule("model.layers").children():
        shard(layer)
    shard(model)
    cap(limit_bytes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    return Contender(functools.partial(train_step, model, optimizer, clip=True))


def zero(
    stage: int, cpu_ratio: float = 1, release: bool = False, offload_weights: bool = False
) -> Result:
    """DeepSpeed's "zero_optimization", with that ratio of the optimizer's state on the host."""
    pinned = {"device": "cpu", "pin_memory": True}
    settings = {
        "stage": stage,
        "offload_optimizer": pinned | {"ratio": cpu_ratio},
        "overlap_comm": True,
        "reduce_bucket_size": 2e8,
    }
    if stage < 3:
        return settings
    # The share of the state on the GPU is set in whole groups, so they are small.
    settings["sub_group_size"] = 2e8
    if offload_weights:
        settings["offload_param"] = pinned
    if release or offload_weights:
        return settings | {"stage3_max_live_parameters": 2e8, "stage3_max_reuse_distance": 2e8}
    # Weights stay gathered, which is fastest where they fit.
    return settings | {
        "stage3_param_persistence_threshold": 1e12,
        "stage3_max_live_parameters": 1e12,
    }


def reflow(main_cores: int, **options: bool) -> Result:
    """The cores that are not kept for the main thread do the updates."""
    return zero(3, **options) | {"reflow": {"main_thread_cores": main_cores}}


def deepspeed_config(
    settings: Result, rows: int, micro_batches: int, lr: float, weight_decay: float
) -> Result:
    return {
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": lr, "weight_decay": weight_decay}},
        "zero_optimization": settings,
    }


def deepspeed(
    model: nn.Module, limit_bytes: int | None, micro_batches: int, settings: Result
) -> Contender:
    from deepspeed import initialize

    one_rank()
    config = deepspeed_config(settings, 1, micro_batches, LR, WEIGHT_DECAY)
    engine = initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    cap(limit_bytes)

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        losses = []
        for batch in batches:
            loss = engine(batch, labels=batch).loss
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        first: torch.Tensor = losses[0]
        return first

    return Contender(step, details=lambda: {"settings": settings})


def roundpipe(model: Any, limit_bytes: int | None, _micro_batches: int, parts: int) -> Contender:
    """Its preset for Llama, with its chunked loss and its Adam. It cuts a batch into `parts`."""
    import roundpipe as library
    from roundpipe.models import llama

    # The preset calls this with the arguments of transformers 4. For rows with no padding the
    # answer is None, which leaves the masking to the attention kernel.
    llama.create_causal_mask = lambda **_: None
    # RoundPipe recomputes each layer by itself.
    model.gradient_checkpointing_disable()
    piped = library.wrap_model_to_roundpipe(model.cpu(), True, optim_dtype=torch.float32)
    masters = list(piped.optim_parameters())
    optimizer = library.optim.Adam(
        masters, LR, weight_decay=WEIGHT_DECAY, decoupled_weight_decay=True
    )
    cap(limit_bytes)
    # Its planner takes this share of the card's memory, and knows nothing of the cap.
    planned = {"model_memory_limit": 0.6 * limit_bytes / 2**30} if limit_bytes else {}

    def update() -> None:
        nn.utils.clip_grad_norm_(masters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

    def backward(batch: torch.Tensor, count: int) -> torch.Tensor:
        plan = library.ModelExecutePlan.auto("fused", piped, **planned)
        options = {"return_logits": False, "num_items_in_batch": batch[:, 1:].numel() * count}
        loss: torch.Tensor = piped.forward_backward(
            input_kwargs={"input_ids": batch, "labels": batch} | options,
            loss_fn=lambda outputs, _: outputs.loss,
            run_config=library.RoundPipeRunConfig(
                num_microbatch=min(parts, len(batch)), preserve_rng_state=False, execute_plan=plan
            ),
        )
        return loss * count

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        losses = [backward(batch.cpu(), len(batches)) for batch in batches]
        # Its default trains on the weights of the step before.
        piped.step(update, is_async=False)
        return losses[0]

    return Contender(step)


def bitsandbytes(model: nn.Module, limit_bytes: int | None, _micro_batches: int) -> Contender:
    """8-bit moments on the GPU, and no master weights."""
    from bitsandbytes.optim import AdamW8bit

    cap(limit_bytes)
    optimizer = AdamW8bit(model.parameters(), lr=LR, weight_decay=WEIGHT_DECAY)
    return Contender(functools.partial(train_step, model, optimizer, clip=True))


def flashoptim(
    model: nn.Module, limit_bytes: int | None, _micro_batches: int, master_bits: int
) -> Contender:
    """8-bit moments on the GPU. With 16 bits there is no master beside the weight."""
    from flashoptim import FlashAdamW

    cap(limit_bytes)
    bits = None if master_bits == 16 else master_bits
    optimizer = FlashAdamW(model.parameters(), lr=LR, master_weight_bits=bits)
    return Contender(functools.partial(train_step, model, optimizer, clip=True))


def torchao(
    model: nn.Module, limit_bytes: int | None, micro_batches: int, release: bool
) -> Contender:
    """Fused AdamW in bf16 on the CPU. Gradients leave as they arrive, so it cannot clip."""
    from torchao.optim import CPUOffloadOptimizer

    if release and micro_batches > 1:
        raise ValueError("torchao cannot add up gradients that it has released")
    cap(limit_bytes)
    optimizer = CPUOffloadOptimizer(
        model.parameters(), torch.optim.AdamW, offload_gradients=release, lr=LR, fused=True
    )
    return Contender(functools.partial(train_step, model, optimizer))


def trl_offloading(model: nn.Module) -> Any:
    """The context in which SFTTrainer runs each step under `activation_offloading=True`."""
    from accelerate import PartialState
    from trl.models import get_act_offloading_ctx_manager

    # TRL's log raises an error until this exists.
    PartialState()
    return get_act_offloading_ctx_manager(model)


def deepspeed_offloading(_model: nn.Module) -> Any:
    """The context that moves the inputs of checkpointed blocks on a stream of its own."""
    from deepspeed.runtime.activation_checkpointing import offload_activations

    return offload_activations.get_checkpoint_hidden_states_offloading_ctx_manager()


def keep_attention(model: Any) -> None:
    """TRL's selective checkpointing, which does not recompute attention."""
    from trl.models import enable_selective_activation_checkpointing

    enable_selective_activation_checkpointing(model)
    model.gradient_checkpointing_enable()


#: Settings of diffusers' group offloading. With a stream, a group is at most one block.
GROUP_OFFLOADING: dict[str, Result] = {
    "blocks": {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True},
    "leaves": {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
    "leaves_waiting": {"offload_type": "leaf_level", "use_stream": True, "record_stream": False},
}


def offload_frozen_blocks(model: Any, device: torch.device, setting: str) -> None:
    """Group offloading for training a FLUX shape's adapters, which stay on the GPU.

    Its prefetch follows the order of the forward, and backward recomputes the blocks in the
    opposite order. So each block is offloaded by itself.
    """
    from diffusers.hooks import apply_group_offloading

    # It would put an adapter's old values back after each use, and take a norm's weight away
    # between recomputation and backward. So it must not see them, and they stay on the GPU.
    hidden = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, nn.RMSNorm) or name in ("lora_A", "lora_B")
    ]
    for parent, name, _ in hidden:
        setattr(parent, name, None)
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        apply_group_offloading(block, device, **GROUP_OFFLOADING[setting])
    for parent, name, child in hidden:
        setattr(parent, name, child)
    # Each block has got a stream, and memory that one stream has freed is of no use to another.
    stream = torch.cuda.Stream()
    for module in model.modules():
        registry = getattr(module, "_diffusers_hook", None)
        if registry and (hook := registry.get_hook("group_offloading")) and hook.group.stream:
            hook.group.stream = stream
