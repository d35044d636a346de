"""Fine-tunes the transformer of a FLUX pipeline on captioned images, whole or with LoRA.

The text encoders, the VAE, the transformer and its moving average all share one memory limit.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import peft
import torch
from diffusers import FluxPipeline
from diffusers.training_utils import EMAModel
from diffusers.utils import load_image
from torch.nn import functional

import twinmem

IMAGE_TYPES = (".png", ".jpg", ".jpeg", ".webp")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a FLUX pipeline: its folder, or its name on the Hugging Face hub")
    add("data", type=Path, help="a folder of images, each with its caption in NAME.txt")
    add("output", type=Path, help="a folder for the result. A run resumes from its checkpoint")
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, not the weights")
    add("--int8", action="store_true", help="with --lora, keep the frozen weights in 8 bits")
    add("--memory-limit", help="such as 22GiB")
    add("--model-data-limit")
    add("--device", default="auto")
    add("--steps", type=int, default=1000)
    add("--save-every", type=int, default=250, metavar="STEPS")
    add("--batch-size", type=int, default=1)
    add("--pixels", type=int, default=1024, help="the side of the square images")
    add("--text-tokens", type=int, default=512)
    add("--lr", type=float, help="by default 1e-4 with --lora, and else 1e-5")
    add("--ema-decay", type=float, default=0.999)
    add("--prompt", help="draws sample.png with the averaged weights at the end")
    add("--sampling-steps", type=int, default=28)
    options = parser.parse_args()
    if options.int8 and not options.lora:
        parser.error("--int8 needs --lora, since 8-bit weights are frozen")
    files = sorted(options.data.glob("*"))
    options.images = [path for path in files if path.suffix.lower() in IMAGE_TYPES]
    if not options.images:
        parser.error(f"{options.data} has no images")
    for path in options.images:
        if not path.with_suffix(".txt").is_file():
            parser.error(f"{path} has no caption in {path.with_suffix('.txt').name}")
    return options


def load_pipeline(options: argparse.Namespace) -> Any:
    """It stays on the CPU, and only what is to train requires gradients."""
    # In PyTorch 2.11, cuDNN's attention gets the gradients of this model wrong.
    torch.backends.cuda.enable_cudnn_sdp(False)
    pipeline = FluxPipeline.from_pretrained(options.model, dtype=torch.bfloat16)
    for module in (pipeline.text_encoder, pipeline.text_encoder_2, pipeline.vae):
        module.requires_grad_(False)
    transformer = pipeline.transformer.requires_grad_(not options.lora).train()
    transformer.enable_gradient_checkpointing()
    if options.lora:
        targets = ["to_q", "to_k", "to_v", "to_out.0"]
        config = peft.LoraConfig(r=options.lora, lora_alpha=options.lora, target_modules=targets)
        transformer.add_adapter(config)
    if options.int8:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        def is_frozen_block_layer(module: torch.nn.Module, name: str) -> bool:
            return type(module) is torch.nn.Linear and "blocks" in name and "lora_" not in name

        quantize_(transformer, Int8WeightOnlyConfig(version=2), is_frozen_block_layer)
    return pipeline


def flow_matching_loss(
    pipeline: Any, paths: list[Path], options: argparse.Namespace
) -> torch.Tensor:
    """The transformer learns the direction from an image's latents to noise."""
    device, vae, side = pipeline.device, pipeline.vae, options.pixels
    captions = [path.with_suffix(".txt").read_text(encoding="utf-8").strip() for path in paths]
    images = [load_image(str(path)) for path in paths]
    pixels = pipeline.image_processor.preprocess(images, side, side, resize_mode="crop")
    with torch.no_grad():
        text, pooled, text_ids = pipeline.encode_prompt(
            captions, max_sequence_length=options.text_tokens
        )
        latents = vae.encode(pixels.to(device, vae.dtype)).latent_dist.sample()
        latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
    # Each patch of 2 x 2 latents is one token.
    clean = functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
    noise, image_ids = pipeline.prepare_latents(
        len(paths), latents.shape[1], side, side, clean.dtype, device, None
    )
    time = torch.randn(len(paths), device=device).sigmoid().to(clean.dtype)
    guided = pipeline.transformer.config.guidance_embeds
    prediction = pipeline.transformer(
        hidden_states=torch.lerp(clean, noise, time.view(-1, 1, 1)),
        timestep=time,
        guidance=torch.ones_like(time) if guided else None,
        encoder_hidden_states=text,
        pooled_projections=pooled,
        txt_ids=text_ids,
        img_ids=image_ids,
    ).sample
    return functional.mse_loss(prediction.float(), (noise - clean).float())


def export(pipeline: Any, options: argparse.Namespace) -> None:
    """Writes files that diffusers loads without twinmem."""
    if options.lora:
        adapters = peft.get_peft_model_state_dict(pipeline.transformer)
        pipeline.save_lora_weights(options.output, transformer_lora_layers=adapters)
    else:
        pipeline.transformer.save_pretrained(options.output / "transformer")
    if options.prompt:
        pipeline.transformer.eval()
        drawn = pipeline(
            options.prompt,
            height=options.pixels,
            width=options.pixels,
            num_inference_steps=options.sampling_steps,
            max_sequence_length=options.text_tokens,
        )
        drawn.images[0].save(options.output / "sample.png")


def main() -> None:
    options = parse_arguments()
    torch.manual_seed(0)
    pipeline = load_pipeline(options)
    weights = [weight for weight in pipeline.transformer.parameters() if weight.requires_grad]
    rate = options.lr or (1e-4 if options.lora else 1e-5)
    kind = twinmem.optim.AdamW if options.lora else twinmem.optim.AdamW8bit
    optimizer = kind(weights, lr=rate, max_grad_norm=1.0)
    # Made before `manage`, the average starts on the CPU. In bf16 its small steps would be lost.
    ema = EMAModel(weights, decay=options.ema_decay)
    ema.to(dtype=torch.float32)

    limits = {"memory_limit": options.memory_limit, "model_data_limit": options.model_data_limit}
    with twinmem.manage(pipeline, optimizer, options.device, **limits) as rt:
        rt.manage_tensors(ema.shadow_params, name="ema")
        checkpoint = options.output / "checkpoint"
        if (checkpoint / "twinmem-checkpoint.json").exists():
            ema.optimization_step = rt.load(checkpoint)["step"]

        for step in range(ema.optimization_step + 1, options.steps + 1):
            chosen = torch.randint(len(options.images), (options.batch_size,)).tolist()
            loss = flow_matching_loss(pipeline, [options.images[i] for i in chosen], options)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.step(weights)
            print(f"step {step}: loss {loss.item():.4f}")
            if step % options.save_every == 0 or step == options.steps:
                rt.save(checkpoint, extra={"step": step})

        ema.copy_to(weights)
        export(pipeline, options)
        peak, moved = rt.totals.peak_model_bytes, rt.totals.move_volume
        print(f"Most model data on the device: {twinmem.format_bytes(peak)}")
        print(f"Moved: {twinmem.format_bytes(moved)}")


if __name__ == "__main__":
    main()
