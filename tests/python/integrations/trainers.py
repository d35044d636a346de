"""Tiny models, data and runs of a Trainer, for the tests of this folder."""

import contextlib
import json
import sys

import torch

import twinmem
from support import ON_GPU, llama, snapshot

FAST = {"adamw": twinmem.optim.AdamW, "adamw8bit": twinmem.optim.AdamW8bit}
QUIET = {"use_cpu": not ON_GPU, "disable_tqdm": True, "report_to": []}


@contextlib.contextmanager
def own_main_module():
    """Puts back what `twinmem run` leaves to its script until the process ends."""
    former = sys.modules["__main__"], sys.argv, list(sys.path)
    try:
        yield
    finally:
        sys.modules["__main__"], sys.argv, sys.path[:] = former


def small_llama():
    return llama(num_hidden_layers=2, attention_dropout=0.1)


def trainer_of(trainer_class, folder, model=None, optimizer=None, **changes):
    from transformers import TrainingArguments

    rows = torch.randint(128, (24, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
    }
    model = model or small_llama()
    return trainer_class(
        model,
        TrainingArguments(folder, **settings | QUIET | changes),
        train_dataset=data,
        eval_dataset=data[:4],
        optimizers=(optimizer and optimizer(model), None),
    )


def trained(trainer_class, folder, resume=None, **changes):
    trainer = trainer_of(trainer_class, folder, **changes)
    trainer.train(resume)
    return trainer


def logged(trainer, *keys):
    """The last of `keys` that each entry of the log has."""
    log = [[entry[key] for key in keys if key in entry][-1:] for entry in trainer.state.log_history]
    return torch.tensor([value for values in log for value in values], dtype=torch.float64)


def results(trainer, keys=("loss", "grad_norm", "eval_loss")):
    return snapshot(trainer.model, trainer.optimizer) | {"log": logged(trainer, *keys)}


def unmanaged(trainer_class, optimizer):
    """What `managed_trainer(trainer_class, optimizer=optimizer)` must equal, with no runtime."""

    class Unmanaged(trainer_class):
        def create_optimizer(self):
            args = self.args
            settings = {
                "lr": args.learning_rate,
                "betas": (args.adam_beta1, args.adam_beta2),
                "eps": args.adam_epsilon,
                "max_grad_norm": args.max_grad_norm or None,
                "seed": args.seed,
            }
            self.optimizer_cls_and_kwargs = (FAST[optimizer], settings)
            # The Trainer then only measures the norm.
            args.max_grad_norm = 0
            return super().create_optimizer()

    return Unmanaged if optimizer else trainer_class


def tokenizer():
    """Knows the words w0 to w124, and has a chat template."""
    import tokenizers
    import transformers

    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(125))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}",
    )


def saved_model(folder, model=None):
    """The name of a model, as a Trainer of TRL takes it."""
    model = model or llama(num_hidden_layers=2, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def saved_chats(folder):
    """A file of conversations, alone in a new folder."""
    folder.mkdir()
    with (folder / "train.jsonl").open("w") as file:
        for i in range(16):
            question = {"role": "user", "content": f"w{i} " * (1 + i % 3)}
            answer = {"role": "assistant", "content": f"w{i + 1} w{i + 2}"}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return folder / "train.jsonl"
