"""Models built on the meta device get their values straight in managed memory."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import twinmem
from runtime.test_models import tiny_transformer
from support import (
    DEVICE,
    TORCH_DEVICE,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)
from twins import adamw


def on_meta(build):
    with torch.device("meta"):
        return build()


def assert_all_on_meta(model):
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


@pytest.fixture
def file(tmp_path):
    save_file(mlp().state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_saved_llama_streams_in_and_trains_like_plain(device, tmp_path, shard_size):
    plain = llama()
    plain.save_pretrained(tmp_path, max_shard_size=shard_size)
    plain_optimizer = adamw(plain.to(TORCH_DEVICE))
    train(plain, plain_optimizer, llama_loss, 2)

    model = on_meta(llama)
    weights, optimizer, most = list(model.parameters()), adamw(model), weight_bytes(model) // 3
    with twinmem.manage(model, optimizer, device, model_data_limit=most, weights=tmp_path) as rt:
        assert rt.totals.move_volume == 0
        assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
        assert model.lm_head.weight is model.model.embed_tokens.weight
        train(model, optimizer, llama_loss, 2)
    assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize(
    "name", ["MixtralForCausalLM", "GPTNeoXForCausalLM", "LlavaForConditionalGeneration"]
)
def test_files_that_name_and_cut_tensors_otherwise(device, tmp_path, name, original_format):
    plain = tiny_transformer(name)
    plain.save_pretrained(tmp_path, save_original_format=original_format)
    model = on_meta(lambda: tiny_transformer(name))
    with twinmem.manage(model, device=device, weights=tmp_path) as rt:
        assert_same_bits(snapshot(model), snapshot(plain))
        for weight in model.parameters():
            weight.data.zero_()
        rt.load(tmp_path)
        assert_same_bits(snapshot(model), snapshot(plain))


OLDER_NAMES = {
    "BertForMaskedLM": ("LayerNorm.weight", "LayerNorm.gamma"),
    "LlavaForConditionalGeneration": ("vision_tower.", "vision_tower.vision_model."),
}


@pytest.mark.parametrize("name", OLDER_NAMES)
def test_files_with_names_that_transformers_no_longer_writes(device, tmp_path, name):
    plain = tiny_transformer(name)
    plain.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    older = {key.replace(*OLDER_NAMES[name]): value.clone() for key, value in saved.items()}
    assert older.keys() != saved.keys()
    save_file(older, tmp_path / "older.safetensors")
    model = on_meta(lambda: tiny_transformer(name))
    with twinmem.manage(model, device=device, weights=tmp_path / "older.safetensors"):
        assert_same_bits(snapshot(model), snapshot(plain))


def test_files_in_which_only_some_names_lose_a_prefix(device, tmp_path):
    from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

    text = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 2, "hidden_size": 32, "embed_dim": 32, "num_heads": 2}
    config = Qwen2VLConfig(text_config=text, vision_config=vision)
    plain = Qwen2VLForConditionalGeneration(config)
    plain.save_pretrained(tmp_path)
    model = on_meta(lambda: Qwen2VLForConditionalGeneration(config))
    with twinmem.manage(model, device=device, weights=tmp_path):
        assert_same_bits(snapshot(model), snapshot(plain))


def test_a_models_own_layout_needs_none_of_its_conversions(device, tmp_path):
    kind = getattr(pytest.importorskip("transformers"), "Inkling2ForCausalLM", None)
    if kind is None:
        pytest.skip("needs a later transformers")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "n_routed_experts": 8}
    sizes |= {"vocab_size": 64, "unpadded_vocab_size": 64, "num_hidden_layers": 1}
    config = kind.config_class(**sizes)
    plain = kind(config)
    plain.save_pretrained(tmp_path, save_original_format=False)
    model = on_meta(lambda: kind(config))
    with twinmem.manage(model, device=device, weights=tmp_path):
        assert_same_bits(snapshot(model), snapshot(plain))


@pytest.mark.parametrize("init", [False, True])
def test_files_with_tensors_that_the_model_splits_are_refused(device, tmp_path, init):
    from transformers import NomicBertConfig, NomicBertModel

    config = NomicBertConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    NomicBertModel(config).save_pretrained(tmp_path)
    model = on_meta(lambda: NomicBertModel(config))
    with pytest.raises(twinmem.InvalidArgumentError, match=r"q_proj.*Wqkv.*from_pretrained"):
        twinmem.manage(model, device=device, weights=tmp_path, init=init)
    assert_all_on_meta(model)


def test_init_does_not_hide_that_names_differ(device, file):
    model = on_meta(mlp)
    model[7] = on_meta(lambda: nn.Linear(2, 2))
    with pytest.raises(twinmem.InvalidArgumentError, match=r"lacks 7\.weight.*has 7\.0\.bias"):
        twinmem.manage(model, device=device, weights=file)
    with pytest.warns(match=r"lacks: 7\.0\.bias.*start anew: 7\.weight, 7\.bias"):
        twinmem.manage(model, device=device, weights=file, init=True).close()


def test_lora_on_a_streamed_model(device, tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted(base):
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))
        return model, adamw(model)

    llama().save_pretrained(tmp_path)
    plain, plain_optimizer = adapted(llama().to(TORCH_DEVICE))
    train(plain, plain_optimizer, llama_loss)
    base = on_meta(llama)
    most = weight_bytes(base) // 3
    with twinmem.manage(base, device=device, model_data_limit=most, weights=tmp_path) as rt:
        model, optimizer = adapted(base)
        rt.manage_optimizer(optimizer)
        train(model, optimizer, llama_loss)
        assert rt.last_iteration.steady
        assert_same_bits(snapshot(model, optimizer), snapshot(plain, plain_optimizer))


@pytest.mark.parametrize("whole", [True, False], ids=["PeftModel", "its base"])
@pytest.mark.parametrize("saver", ["transformers", "twinmem"])
def test_adapters_may_be_added_before_the_weights_are_streamed(device, tmp_path, whole, saver):
    from peft import LoraConfig, get_peft_model

    def adapted():
        config = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["norm", "lm_head"])
        model = on_meta(lambda: get_peft_model(llama(), config))
        return model if whole else model.get_base_model()

    plain = llama()
    nn.init.normal_(plain.model.norm.weight)
    if saver == "transformers":
        plain.save_pretrained(tmp_path)
    else:
        with twinmem.manage(plain, device=device) as rt:
            rt.save(tmp_path)
    model, tokens = adapted(), torch.arange(8, device=TORCH_DEVICE)[None]
    with pytest.raises(twinmem.InvalidArgumentError, match=r"lacks .*lora_A.*init=True"):
        twinmem.manage(model, device=device, weights=tmp_path)
    with twinmem.manage(model, device=device, weights=tmp_path, init=True):
        assert model(tokens).logits.equal(plain.to(TORCH_DEVICE)(tokens).logits)
        assert all(w.any() for name, w in model.named_parameters() if "lora_A" in name)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_lora_starts_at_zero_whatever_its_parents_initialise(device, tmp_path, on_cpu):
    from peft import LoraConfig, get_peft_model

    def build():
        return nn.Transformer(16, 2, 1, 1, 32, batch_first=True)

    save_file(build().state_dict(), tmp_path / "model.safetensors")
    model = on_meta(lambda: get_peft_model(build(), LoraConfig(target_modules=["linear1"])))
    layer = model.get_base_model().decoder.layers[0].linear1
    if on_cpu:
        layer.lora_A.to_empty(device="cpu")
        layer.lora_B.to_empty(device="cpu")
        layer.reset_lora_parameters("default", True)
    with twinmem.manage(model, device=device, weights=tmp_path, init=True):
        assert layer.lora_A.default.weight.any()
        assert not any(w.any() for name, w in model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LoraConfig", {"use_dora": True}),
        ("LoraConfig", {"init_lora_weights": False}),
        ("LoraConfig", {"layer_replication": [[2, 4], [0, 2]]}),
        ("AdaLoraConfig", {"total_step": 9}),
        ("IA3Config", {}),
        ("PromptTuningConfig", {"num_virtual_tokens": 2}),
    ],
)
def test_other_adapters_must_come_after_the_weights(device, tmp_path, kind, options):
    import peft

    llama().save_pretrained(tmp_path)
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(on_meta(llama), config)
    with pytest.raises(twinmem.InvalidArgumentError, match=r"Add this adapter after manage\(\)"):
        twinmem.manage(model, device=device, weights=tmp_path, init=True)


def test_a_new_head_needs_init(device, tmp_path):
    base = llama(tie_word_embeddings=False).model
    base.save_pretrained(tmp_path)
    model = on_meta(lambda: llama(tie_word_embeddings=False))
    with pytest.raises(twinmem.InvalidArgumentError, match=r"lacks lm_head\.weight"):
        twinmem.manage(model, device=device, weights=tmp_path)
    assert_all_on_meta(model)
    with twinmem.manage(model, device=device, weights=tmp_path, init=True):
        assert_same_bits(snapshot(model.model), snapshot(base))
        assert 0.015 < model.lm_head.weight.std() < 0.025


def test_dtypes_convert_and_unused_tensors_are_named(device, file):
    model = on_meta(lambda: mlp(7).bfloat16())
    with pytest.warns(match="7.0.bias"), twinmem.manage(model, device=device, weights=file):
        assert_same_bits(snapshot(model), snapshot(mlp(7).bfloat16()))


def test_parameters_that_share_memory_stay_tied(device, tmp_path):
    model = on_meta(lambda: mlp(2))
    model[1][0].weight.data = model[0][0].weight.data
    stored = mlp(2).state_dict()
    del stored["1.0.weight"]
    save_file(stored, tmp_path / "a.safetensors")
    (tmp_path / "._a.safetensors").write_bytes(b"\0\5\26\7")
    with twinmem.manage(model, device=device, weights=tmp_path):
        assert torch.equal(model[1][0].weight.cpu(), stored["0.0.weight"])


def test_init_draws_what_the_constructors_draw(device):
    with TORCH_DEVICE:
        plain = mlp()
    model = on_meta(mlp)
    most = weight_bytes(model) // 4
    with twinmem.manage(model, device=device, model_data_limit=most, init=True) as rt:
        assert_same_bits(snapshot(model), snapshot(plain))
        assert rt.totals.peak_model_bytes <= most
        assert rt.warmup
        mlp_loss(model).backward()


def test_init_spares_tensors_that_came_with_values(device):
    model = nn.Sequential(mlp(2), on_meta(lambda: nn.Linear(4, 4)))

    def init(module):
        for weight in module.parameters():
            weight.data.fill_(3)

    with twinmem.manage(model, device=device, init=init):
        assert_same_bits(snapshot(model[0]), snapshot(mlp(2)))
        assert model[1].weight.eq(3).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_tensor_that_init_misses_is_an_error(device, dtype):
    model = on_meta(mlp)
    model[3].register_buffer("table", torch.ones(3, dtype=dtype, device="meta"))
    with pytest.raises(twinmem.InvalidArgumentError, match=r"nothing gave values to 3\.table\."):
        twinmem.manage(model, device=device, init=True)
    assert_all_on_meta(model)
    del model[3].table
    twinmem.manage(model, device=device, init=True).close()


def test_a_failure_leaves_a_half_built_model_as_it_was(device):
    model = nn.Sequential(on_meta(lambda: nn.Linear(4, 4)), mlp(2))
    with pytest.raises(ZeroDivisionError):
        twinmem.manage(model, device=device, init=lambda _: 1 / 0)
    with pytest.raises(twinmem.InvalidArgumentError, match="Make the optimizer after manage"):
        twinmem.manage(model, torch.optim.Adagrad(model[0].parameters()), device, init=True)
    assert_all_on_meta(model[0])
    assert_same_bits(snapshot(model[1]), snapshot(mlp(2)))


def test_bad_sources_are_named(device, file, tmp_path):
    def assert_refused(message, build=mlp, **options):
        model = on_meta(build)
        with pytest.raises(twinmem.Error, match=message):
            twinmem.manage(model, device=device, **options)
        assert_all_on_meta(model)

    assert_refused("0.0.weight is on the meta device")
    assert_refused("expected a path", weights={})
    assert_refused("No such file", weights=tmp_path / "absent")
    assert_refused("lacks 8.0.weight", lambda: mlp(9), weights=file)
    assert_refused("lacks weight", lambda: nn.Linear(2, 2), weights=file, init=True)
    assert_refused(r"\[32, 32\], but .* \[64, 64\]", lambda: mlp(width=32), weights=file)
    assert_refused("host_limit", weights=file, host_limit="16KiB", model_data_limit="32KiB")
    torch.save(mlp().state_dict(), tmp_path / "model.bin")
    assert_refused("not a whole safetensors file", weights=tmp_path / "model.bin")
    save_file(mlp(1).state_dict(), tmp_path / "second.safetensors")
    assert_refused("in both model.safetensors and second", weights=tmp_path)


PEAK = """
import gc, json, re, sys, torch, twinmem
def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
def on_meta(width, **options):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device="meta") for _ in range(40)))
    most = 4 * width * width + 4096
    return twinmem.manage(model, device=sys.argv[2], model_data_limit=most, **options)
def round_trip(width):
    on_meta(width, init=True).save(sys.argv[1])
    gc.collect()
    with on_meta(width, weights=sys.argv[1]) as rt:
        return rt.model_bytes("host")
round_trip(64)
before = resident("VmRSS")
held = round_trip(1025)
print(json.dumps([resident("VmHWM") - before, held]))
"""


def test_host_memory_stays_within_a_tenth_of_the_model_data(tmp_path):
    script = [sys.executable, "-c", PEAK, tmp_path, DEVICE]
    # The emulated device's memory comes from malloc, which would otherwise keep what is evicted.
    settings = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    peak, held = json.loads(subprocess.check_output(script, env=settings))
    assert held == 40 * 1025 * 1026 * 4
    assert peak <= 1.1 * held
