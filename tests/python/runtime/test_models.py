"""Unmodified models train bit for bit as in plain PyTorch, with half of their weights evicted."""

import warnings

import pytest
import torch
from torch import nn

from support import ON_GPU, TORCH_DEVICE, WIDTH, llama, llama_loss, mlp, mlp_loss, train
from twins import assert_like_plain, at_each_limit, plain_outcome, sgd

VOCABULARY = 64
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
SEQ2SEQ = {"vocab_size": VOCABULARY, "d_model": 32, "decoder_start_token_id": 0}
T5 = SEQ2SEQ | {"d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
BART = SEQ2SEQ | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 48}.items()
}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 16}
RECURRENT = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3}


def tokens():
    return torch.randint(4, VOCABULARY, (2, 8))


def text():
    ids = tokens()
    return {"input_ids": ids, "labels": ids}


def pixels(size=16):
    return torch.randn(2, 3, size, size)


def images():
    return {"pixel_values": pixels(), "labels": torch.tensor([0, 1])}


def captions():
    return {"input_ids": tokens(), "pixel_values": pixels(), "return_loss": True}


def text_about_images():
    ids = tokens()
    ids[:, :4] = 3
    return {"input_ids": ids, "labels": ids, "pixel_values": pixels()}


def speech():
    return {"input_features": torch.randn(2, 8, 16), "labels": tokens()}


TRANSFORMERS = {
    "GPT2LMHeadModel": (text, {k: v for k, v in TEXT.items() if k != "intermediate_size"}),
    "OPTForCausalLM": (text, TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 16, "layerdrop": 0.3}),
    "BloomForCausalLM": (text, TEXT),
    "FalconForCausalLM": (text, TEXT),
    "GPTNeoXForCausalLM": (text, TEXT),
    "Phi3ForCausalLM": (text, GROUPED),
    "Qwen3ForCausalLM": (text, GROUPED),
    "Gemma2ForCausalLM": (text, GROUPED | {"sliding_window": 4}),
    "BertForMaskedLM": (text, TEXT),
    "AlbertForMaskedLM": (text, TEXT | {"embedding_size": 16}),
    "T5ForConditionalGeneration": (text, T5),
    "BartForConditionalGeneration": (text, BART | {"max_position_embeddings": 32}),
    "WhisperForConditionalGeneration": (
        speech,
        BART | WHISPER | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "MixtralForCausalLM": (text, EXPERTS | {"num_local_experts": 4, "num_hidden_layers": 3}),
    "Qwen2MoeForCausalLM": (
        text,
        EXPERTS
        | {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
    ),
    "GptOssForCausalLM": (text, EXPERTS | {"num_local_experts": 4, "num_hidden_layers": 3}),
    "MambaForCausalLM": (text, RECURRENT | {"state_size": 4}),
    "RwkvForCausalLM": (text, RECURRENT | {"context_length": 16}),
    "ViTForImageClassification": (images, VISION | {"patch_size": 4}),
    "ConvNextForImageClassification": (
        images,
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2]},
    ),
    "CLIPModel": (captions, {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}),
    "LlavaForConditionalGeneration": (
        text_about_images,
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": 3,
        },
    ),
}


def assert_trains_like_plain(device, build, loss_of, limit="half", count=3):
    def run(model, optimizer, _):
        train(model, optimizer, loss_of, count)

    if ON_GPU:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        if ON_GPU:
            with warnings.catch_warnings(action="ignore"):
                first, second = (plain_outcome(run, build, sgd) for _ in range(2))
            if not all(torch.equal(first[name], second[name]) for name in first):
                pytest.skip("plain PyTorch does not repeat its own bits")
        return assert_like_plain(device, run, limit, build, sgd)
    finally:
        torch.use_deterministic_algorithms(True)


def tiny_transformer(name):
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**TRANSFORMERS[name][1]))


def transformer_loss(name):
    inputs = TRANSFORMERS[name][0]

    def loss_of(model):
        given = {k: v.to(TORCH_DEVICE) if torch.is_tensor(v) else v for k, v in inputs().items()}
        return model(**given).loss

    return loss_of


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(device, name):
    assert_trains_like_plain(device, lambda: tiny_transformer(name), transformer_loss(name))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_with_activations_evicted_and_results_kept(device, name):
    import transformers

    recomputes = getattr(transformers, name).supports_gradient_checkpointing
    reentrant = list(TRANSFORMERS).index(name) % 2 == 1 if recomputes else None

    def build():
        return checkpointed(tiny_transformer(name), reentrant)

    rt = assert_trains_like_plain(device, build, transformer_loss(name), "activations")
    assert rt.totals.h2d_bytes_by_kind["activation"] > 0
    assert (rt.totals.kept_bytes > 0) == recomputes


def regnet(models):
    stages = models.regnet.BlockParams([1, 2], [16, 32], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, num_classes=4, stem_width=8)


def efficientnet(models):
    block = models.efficientnet.MBConvConfig
    stages = [block(1, 3, 1, 8, 8, 1), block(4, 3, 2, 8, 16, 3)]
    return models.EfficientNet(stages, 0.2, num_classes=4, last_channel=32)


TORCHVISION = {
    "regnet": regnet,
    "efficientnet": efficientnet,
    "densenet": lambda m: m.DenseNet(8, (2, 2), 8, 2, num_classes=4, memory_efficient=True),
    "mobilenet": lambda m: m.MobileNetV2(4, 0.1, [[1, 80, 1, 1], [6, 160, 3, 2]]),
    "shufflenet": lambda m: m.ShuffleNetV2([2, 2, 1], [8, 16, 16, 32, 32], 4),
    "swin": lambda m: m.SwinTransformer([4, 4], 8, [2, 2], [2, 2], [2, 2], num_classes=4),
    "vit": lambda m: m.VisionTransformer(32, 8, 3, 2, 32, 48, num_classes=4),
}


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(device, name, activations):
    from torchvision import models

    def build():
        torch.manual_seed(0)
        return TORCHVISION[name](models).to(memory_format=torch.channels_last)

    def loss_of(model):
        return model(pixels(32).to(TORCH_DEVICE)).logsumexp(-1).mean()

    # In these two, one weight with its gradient is more than half of the model.
    limit = "least" if name in ("mobilenet", "shufflenet") else "half"
    if activations:
        limit = "activations"
    rt = assert_trains_like_plain(device, build, loss_of, limit)
    assert rt.totals.h2d_bytes_by_kind["activation"] > 0 or not activations


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(device, kind):
    def build():
        torch.manual_seed(0)
        return nn.ModuleList(kind(16, 8, 2, bidirectional=True) for _ in range(6))

    def loss_of(model):
        hidden = torch.randn(5, 2, 16).to(TORCH_DEVICE)
        for layer in model:
            hidden = layer(hidden)[0]
        return hidden.square().mean()

    assert_trains_like_plain(device, build, loss_of)


def checkpointed(model, reentrant):
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@at_each_limit
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_lora(device, limit, reentrant):
    from peft import LoraConfig, get_peft_model

    def build():
        config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
        return get_peft_model(checkpointed(llama(num_hidden_layers=2), reentrant), config)

    def run(model, optimizer, _):
        train(model, optimizer, llama_loss, 2)
        model.merge_adapter()
        yield llama_loss(model)
        model.unmerge_adapter()

    assert_like_plain(device, run, limit, build)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_checkpointing_and_autocast(device, reentrant, dtype):
    def loss_of(model):
        with torch.autocast(TORCH_DEVICE.type, dtype, enabled=dtype is not None):
            return llama_loss(model)

    rt = assert_trains_like_plain(
        device, lambda: checkpointed(llama(), reentrant), loss_of, count=4
    )
    assert rt.last_iteration.steady


class Residual(nn.Module):
    """Dynamo passes over a block that is only PyTorch's own modules, and would compile nothing."""

    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, inputs):
        return inputs + self.block(inputs)


@pytest.mark.parametrize("wrap", [False, True], ids=["in place", "wrapped"])
def test_compiled_blocks(device, wrap):
    def build():
        model = nn.Sequential(*map(Residual, mlp(6)))
        for index, block in enumerate(model):
            if wrap:
                model[index] = torch.compile(block)
            else:
                block.compile()
        return model

    torch.compiler.reset()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_trains_like_plain(device, build, mlp_loss, count=3)
    # Each of the 6 blocks, forward and backward, in 3 steps of a plain and of a managed run.
    inductor_calls = sum("Call CompiledFxGraph" in event.name for event in profile.events())
    assert inductor_calls == 6 * 2 * 3 * (4 if ON_GPU else 2)


def test_a_triton_kernel(device, monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    pytest.importorskip("triton")
    from triton_scale import scale

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs, weight):
            ctx.save_for_backward(inputs, weight)
            return scale(inputs, weight)

        @staticmethod
        def backward(ctx, gradient):
            inputs, weight = ctx.saved_tensors
            return scale(gradient.contiguous(), weight), gradient * inputs

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(8, WIDTH))

        def forward(self, inputs):
            return Scale.apply(inputs, self.weight).tanh()

    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Block() for _ in range(6)))

    assert_trains_like_plain(device, build, mlp_loss)
