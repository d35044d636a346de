"""Fine-tunes a chat model with TRL's SFTTrainer, within a memory limit. See docs/trl.md."""

from __future__ import annotations

import argparse
import os

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import twinmem


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", help='a JSON Lines file or a data set of the hub, with "messages" in each row')
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--output", default="chat-model", help="the folder for the model and the checkpoints")
    add("--memory-limit", help="a cap on all device memory, such as 22GiB")
    add("--model-data-limit", help="a cap on weights, gradients and optimizer state")
    add("--optimizer", choices=("adamw", "adamw8bit"), default="adamw8bit")
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, and not the weights")
    add("--learning-rate", type=float, help="by default 2e-5, and 2e-4 with --lora")
    add("--batch-size", type=int, default=4)
    add("--length", type=int, default=1024, help="longer conversations are cut")
    add("--steps", type=int, default=-1, help="by default, one pass over the data")
    add("--save-steps", type=int, default=500)
    add("--resume", action="store_true", help="go on from the last checkpoint in the output folder")
    add("--cpu", action="store_true", help="use the emulated device even if there is a GPU")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    if os.path.isfile(options.data):
        data = load_dataset("json", data_files=options.data, split="train")
    else:
        data = load_dataset(options.data, split="train")
    config = SFTConfig(
        options.output,
        # twinmem's optimizers keep the precision of fp32 for these weights.
        model_init_kwargs={"dtype": torch.bfloat16},
        learning_rate=options.learning_rate or (2e-4 if options.lora else 2e-5),
        per_device_train_batch_size=options.batch_size,
        max_length=options.length,
        num_train_epochs=1,
        max_steps=options.steps,
        save_steps=options.save_steps,
        save_total_limit=2,
        use_cpu=options.cpu or not torch.cuda.is_available(),
    )
    adapters = None
    if options.lora:
        adapters = LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM")

    trainer_class = twinmem.managed_trainer(
        SFTTrainer,
        optimizer=options.optimizer,
        memory_limit=options.memory_limit,
        model_data_limit=options.model_data_limit,
    )
    trainer = trainer_class(options.model, config, train_dataset=data, peft_config=adapters)
    with trainer.twinmem as rt:
        trainer.train(resume_from_checkpoint=options.resume)
        trainer.save_model()
        peak = twinmem.format_bytes(rt.totals.peak_model_bytes)
        print(f"Saved in {options.output}. Model data on the device peaked at {peak}.")


if __name__ == "__main__":
    main()
