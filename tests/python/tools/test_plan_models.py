"""What `twinmem plan` makes of a config: its class, adapters, quantised weights and diffusers."""

import json

import pytest
import torch

import twinmem
from twinmem._tools.plan import dry_run

LLAMA = {"model_type": "llama", "vocab_size": 1000, "hidden_size": 512, "intermediate_size": 1024,
         "num_hidden_layers": 1, "num_attention_heads": 4}  # fmt: skip
#: The elements of its seven linear layers.
LINEAR = 4 * 512 * 512 + 3 * 512 * 1024
HEADS = {"num_layers": 1, "num_attention_heads": 2}
FLUX = HEADS | {"num_single_layers": 1, "guidance_embeds": True}
BLOCKS = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
UNET = {"block_out_channels": [32, 32, 32], "layers_per_block": 1, "sample_size": 16}


def plan(model, **options):
    return twinmem.plan(model, "16GiB", host_limit=None, **options)


def total(answer, kind):
    return sum(answer.homes[kind].values())


def test_t5s_encoder_is_planned_without_a_decoder():
    from transformers import T5Config, T5EncoderModel

    config = T5Config(num_layers=1, architectures=["T5EncoderModel"])
    with torch.device("meta"):
        expected = T5EncoderModel(T5Config(num_layers=1)).num_parameters()
    answer = plan(config)
    assert (answer.model, answer.parameters, answer.logits_bytes) == ("T5EncoderModel", expected, 0)
    assert total(answer, "gradient") == 2 * expected


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (LLAMA, "LlamaForSequenceClassification"),
        (LLAMA, "LlamaModel"),
        ({"model_type": "bert", "num_hidden_layers": 1}, "BertForPreTraining"),
        (
            {"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1},
            "BartForSequenceClassification",
        ),
    ],
)
def test_the_class_that_the_config_names_trains_whole(fields, name):
    answer = plan(fields | {"architectures": [name]})
    assert (answer.model, total(answer, "gradient")) == (name, 2 * answer.parameters)


def test_a_class_that_transformers_lacks_is_named_beside_its_stand_in():
    answer = plan(LLAMA | {"architectures": ["LLaMAForCausalLM"]})
    assert answer.model == "LlamaForCausalLM"
    assert "names LLaMAForCausalLM" in str(answer)


def test_a_loop_over_tokens_gets_a_warning_and_no_search_for_longer_sequences(monkeypatch):
    monkeypatch.setattr(dry_run, "MOST_OPS", 5000)
    mamba = {"model_type": "mamba", "num_hidden_layers": 1}
    with pytest.warns(match=r"more than 5,000 ops.*A shorter sequence"):
        assert plan(mamba, sequence=256).fits
    # The second dry run, which is near the longest sequence, has too many ops as well.
    answer = plan(mamba, sequence=16)
    assert (answer.fits, answer.longest_sequence) == (True, 16)
    assert "none above 16 was checked" in str(answer)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "gpt2", "n_layer": 1, "n_positions": 64}, "its table of positions"),
        (LLAMA | {"max_position_embeddings": 64}, "its context"),
    ],
)
def test_a_sequence_beyond_the_models_maximum_is_named_beside_the_verdict(fields, words):
    assert "maximum" not in str(plan(fields, sequence=64))
    answer = plan(fields, sequence=65)
    caveat = answer.to_dict()["assumptions"][-1]
    assert "maximum of 64 positions" in caveat
    assert words in caveat
    assert str(answer).splitlines()[1] == f"It fits in 16.00 GiB. {caveat}"


def test_lora_trains_only_its_adapters_and_sends_no_weight_back():
    fields = LLAMA | {"num_hidden_layers": 4}
    options = {"lora": 8, "lora_targets": ["q_proj", "up_proj"], "fused_loss": True}
    least = plan(fields, tokens=64, **options).least_device_bytes
    answer = twinmem.plan(fields, least + (4 << 20), 64, host_limit=None, **options)
    assert answer.trained_parameters == 4 * 8 * (512 + 512 + 512 + 1024)
    # PEFT keeps adapters in fp32.
    assert total(answer, "gradient") == 4 * answer.trained_parameters
    assert total(answer, "optimizer_state") == 8 * answer.trained_parameters
    assert answer.d2h_bytes <= 16 * answer.trained_parameters < 2 * LINEAR < answer.h2d_bytes


def test_lora_on_a_mixture_of_experts():
    answer = plan(LLAMA | {"model_type": "mixtral", "num_key_value_heads": 4}, lora=4)
    assert 0 < answer.trained_parameters < answer.parameters / 20


class TestQuantization:
    @staticmethod
    def linear_bytes(answer):
        others = answer.parameters - answer.trained_parameters - LINEAR
        stored = total(answer, "weight") + answer.trace.fixed_bytes
        return stored - 2 * others - 4 * answer.trained_parameters

    @pytest.mark.parametrize("double", [False, True])
    def test_4_bit_weights_are_as_large_as_those_of_bitsandbytes(self, double):
        functional = pytest.importorskip("bitsandbytes.functional")
        from transformers import BitsAndBytesConfig

        described = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
        )
        answer = plan(LLAMA | {"quantization_config": described.to_dict()})
        codes, state = functional.quantize_4bit(
            torch.randn(512, 512), compress_statistics=double, quant_type="nf4"
        )
        real = codes.nbytes + state.absmax.nbytes + (state.state2.absmax.nbytes if double else 0)
        assert self.linear_bytes(answer) == pytest.approx(real * LINEAR / 512**2, rel=0.001)
        assert (answer.quantization, answer.lora) == ("nf4", 16)

    @pytest.mark.parametrize(
        ("described", "bytes_each"),
        [
            ({"load_in_8bit": True, "llm_int8_skip_modules": ["mlp"]}, 0.4 + 0.6 * 2),
            (
                {
                    "quant_method": "torchao",
                    "quant_type": {"default": {"_type": "Int8WeightOnlyConfig"}},
                },
                1,
            ),
            ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 0.52),
        ],
    )
    def test_other_formats(self, described, bytes_each):
        answer = plan(LLAMA | {"quantization_config": described})
        assert self.linear_bytes(answer) == pytest.approx(bytes_each * LINEAR, rel=0.01)
        # GPTQ's codes are buffers.
        assert (answer.trace.fixed_bytes > LINEAR / 2) == ("bits" in described)

    def test_the_option_overrides_the_config(self):
        fields = LLAMA | {"quantization_config": {"quant_method": "unheard of"}}
        whole = plan(fields, quantization="none")
        assert (whole.lora, whole.trained_parameters) == (None, whole.parameters)


class TestDiffusers:
    @pytest.fixture(autouse=True)
    def diffusers(self):
        return pytest.importorskip("diffusers")

    @pytest.mark.parametrize(
        ("name", "fields", "sequence"),
        [
            ("FluxTransformer2DModel", FLUX, 4096),
            ("Flux2Transformer2DModel", FLUX, 4096),
            ("QwenImageTransformer2DModel", HEADS, 4096),
            ("WanTransformer3DModel", HEADS, 4096),
            ("SD3Transformer2DModel", HEADS | {"caption_projection_dim": 128}, 4096),
            ("PixArtTransformer2DModel", {"num_layers": 1, "caption_channels": 64}, 4096),
            ("SanaTransformer2DModel", {"num_layers": 1}, 1024),
            ("DiTTransformer2DModel", HEADS, 256),
            ("UNet2DModel", UNET | BLOCKS, 64),
        ],
    )
    def test_each_known_denoiser(self, name, fields, sequence):
        answer = plan({"_class_name": name} | fields)
        assert (answer.model, answer.fits, answer.sequence) == (name, True, sequence)
        assert answer.longest_sequence > sequence
        assert total(answer, "weight") == 2 * answer.parameters

    def test_attention_makes_no_matrix_of_scores(self):
        fields = {"_class_name": "DiTTransformer2DModel"} | HEADS
        assert plan(fields, sequence=2**16).non_model_bytes < 2**32 / 2
        assert "twinmem" not in torch.nn.functional.scaled_dot_product_attention.__module__

    def test_a_pipelines_denoiser_trains_and_its_other_parts_take_ram(self, diffusers, tmp_path):
        from transformers import T5Config, T5EncoderModel

        model = diffusers.UNet2DConditionModel(
            **UNET | {"block_out_channels": [32, 32]},
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
            cross_attention_dim=16,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=64,
        )
        model.save_config(tmp_path / "unet")
        vae = diffusers.AutoencoderKL()
        vae.save_config(tmp_path / "vae")
        encoder = T5EncoderModel(T5Config(num_layers=1, vocab_size=100))
        encoder.config.save_pretrained(tmp_path / "text_encoder")
        index = {
            "_class_name": "StableDiffusionXLPipeline",
            "unet": ["diffusers", "UNet2DConditionModel"],
            "vae": ["diffusers", "AutoencoderKL"],
            "text_encoder": ["transformers", "T5EncoderModel"],
            "scheduler": ["diffusers", "DDPMScheduler"],
            "image_encoder": [None, None],
        }
        (tmp_path / "model_index.json").write_text(json.dumps(index))
        answer = plan(tmp_path, lora=4, lora_targets=["to_q"])
        assert answer.parameters - answer.trained_parameters == model.num_parameters()
        frozen = vae.num_parameters() + encoder.num_parameters()
        assert answer.homes["weight"]["host"] == 2 * frozen
        assert "vae, text_encoder wait on the host" in str(answer)
        with pytest.raises(twinmem.InvalidArgumentError, match="for language models"):
            plan(tmp_path, liger=True)
