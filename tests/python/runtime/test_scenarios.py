"""The kinds of fault that make offloading silently wrong, each beside plain PyTorch."""

import copy
import ctypes
import io

import pytest
import torch
from torch import nn

import twinmem
from support import (
    ON_GPU,
    TORCH_DEVICE,
    WIDTH,
    assert_same_bits,
    llama,
    llama_loss,
    mlp,
    mlp_loss,
    snapshot,
    train,
    weight_bytes,
)
from twins import assert_like_plain, at_each_limit, evict_all, sgd, steps


def batch(rows=8):
    return torch.randn(rows, WIDTH).to(TORCH_DEVICE)


@at_each_limit
class TestAccumulation:
    @pytest.mark.parametrize("set_to_none", [True, False])
    def test_backward_always_adds(self, device, limit, set_to_none):
        def run(model, optimizer, _):
            for calls in (1, 3, 2, 5):
                optimizer.zero_grad(set_to_none)
                for _ in range(calls):
                    mlp_loss(model).backward()
                    evict_all(model)
                yield nn.utils.clip_grad_norm_(model.parameters(), 1e9)
                optimizer.step()

        assert_like_plain(device, run, limit, optimizer=sgd)

    def test_gradients_outlive_a_step(self, device, limit):
        def run(model, optimizer, _):
            for _ in range(3):
                mlp_loss(model).backward()
                optimizer.step()

        assert_like_plain(device, run, limit)

    def test_no_gradient_differs_from_a_zero_one(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer)
            model[1][0].weight.grad = None
            model[2][0].weight.grad.zero_()
            optimizer.step()

        assert_like_plain(device, run, limit)


@at_each_limit
class TestWrites:
    def test_weights_loaded_after_the_optimizer_was_built(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer)
            loaded = {name: torch.randn(t.shape) for name, t in model.state_dict().items()}
            model.load_state_dict(loaded)
            optimizer.param_groups[0]["lr"] = 0.0
            steps(model, optimizer, 1)
            assert_same_bits({n: t.cpu() for n, t in model.state_dict().items()}, loaded)

        assert_like_plain(device, run, limit)

    def test_edits_survive_eviction(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer)
            evict_all(model)
            with torch.no_grad():
                model[0][0].weight.mul_(0.5)
            model[1][0].weight.data.add_(0.25)
            model[2][0].weight.detach()[3, ::2] = 7
            model.state_dict()["3.0.weight"].t()[0].zero_()
            optimizer.state[model[4][0].weight]["exp_avg"].neg_()
            evict_all(model)
            steps(model, optimizer)

        assert_like_plain(device, run, limit)


@at_each_limit
class TestRaces:
    @pytest.fixture(autouse=True)
    def _delays(self, device):
        device.inject_delays(5e-5, seed=3)

    def test_forward_straight_after_a_step(self, device, limit):
        def run(model, optimizer, _):
            for _ in range(3):
                steps(model, optimizer, 1)
                yield model(batch())

        assert_like_plain(device, run, limit, build=lambda: mlp(4))

    def test_gradients_read_in_hooks(self, device, limit):
        def run(model, optimizer, _):
            norms = []
            for weight in model.parameters():
                weight.register_post_accumulate_grad_hook(lambda w: norms.append(w.grad.norm()))
            for _ in range(2):
                mlp_loss(model).backward()
                steps(model, optimizer, 1)
            return norms

        assert_like_plain(device, run, limit, build=lambda: mlp(4))

    @pytest.mark.gpu
    def test_training_on_a_side_stream(self, device, limit):
        def run(model, optimizer, _):
            for side in (torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    steps(model, optimizer)
                torch.cuda.current_stream().wait_stream(side)

        assert_like_plain(device, run, limit)


@at_each_limit
class TestNoStandIns:
    def test_an_evicted_tensor_is_itself(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer)
            for weight in model.parameters():
                assert type(weight) is nn.Parameter
                assert weight.device.type == weight.grad.device.type == TORCH_DEVICE.type
                assert weight.untyped_storage().nbytes() == weight.nbytes
                yield torch.tensor(list(repr(weight).encode()))
                yield weight.tolist()
                yield weight.grad.norm()

        assert_like_plain(device, run, limit, build=lambda: mlp(4))

    def test_a_numpy_array_stays_readable(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer)
            arrays = [weight.detach().cpu().numpy() for weight in model.parameters()]
            evict_all(model)
            return arrays

        assert_like_plain(device, run, limit)

    def test_torch_save_and_deepcopy(self, device, limit):
        def run(model, optimizer, _):
            for keep in (saved_and_loaded, copy.deepcopy):
                steps(model, optimizer)
                yield from keep(model.state_dict()).values()
                steps(model, optimizer, 1)
                for state in keep(optimizer.state_dict())["state"].values():
                    yield from state.values()
                steps(model, optimizer, 1)
                yield from keep(list(model.parameters()))
                steps(model, optimizer, 1)
                yield keep(model)(batch())

        assert_like_plain(device, run, limit, build=lambda: mlp(4))

    def test_save_pretrained_opens_without_twinmem(self, device, limit, tmp_path):
        def run(model, optimizer, _):
            steps(model, optimizer, loss_of=llama_loss)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            model.save_pretrained(tmp_path)
            loaded = type(model).from_pretrained(tmp_path)
            assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
            return loaded.state_dict().values()

        assert_like_plain(device, run, limit, build=lambda: llama(num_hidden_layers=2))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@at_each_limit
class TestTheMathsStays:
    def test_an_expert_used_every_third_step(self, device, limit):
        def run(model, optimizer, _):
            for step in range(7):
                used = model if step % 3 == 0 else model[:-1]
                steps(used, optimizer, 1)
            assert optimizer.state[model[-1][0].weight]["step"] == 3

        assert_like_plain(device, run, limit)

    @pytest.mark.parametrize("fused", [False, True])
    def test_a_skipped_step_changes_nothing(self, device, limit, fused):
        def run(model, optimizer, _):
            scaler = torch.amp.GradScaler(TORCH_DEVICE.type, growth_interval=2)
            for step in range(5):
                optimizer.zero_grad()
                scaler.scale(mlp_loss(model)).backward()
                if step == 2:
                    model[-1][1].bias.grad[-1] = float("inf")
                before = model[0][0].weight.detach().clone()
                scaler.step(optimizer)
                scaler.update()
                assert torch.equal(before, model[0][0].weight) == (step == 2)
                yield scaler.get_scale()

        assert_like_plain(
            device, run, limit, optimizer=lambda m: torch.optim.AdamW(m.parameters(), fused=fused)
        )

    def test_buffers_keep_their_dtype(self, device, limit):
        def build():
            model = llama(num_hidden_layers=2)
            for weight in model.parameters():
                weight.data = weight.data.bfloat16()
            return model

        def run(model, optimizer, _):
            steps(model, optimizer, loss_of=llama_loss)
            assert model.model.rotary_emb.inv_freq.dtype == torch.float32
            yield model.model.rotary_emb.inv_freq

        assert_like_plain(device, run, limit, build)

    def test_muon_beside_adamw(self, device, limit):
        def run(model, optimizer, rt):
            muon = torch.optim.Muon([w for w in model.parameters() if w.dim() == 2])
            rt.manage_optimizer(muon)
            for _ in range(3):
                model.zero_grad()
                mlp_loss(model).backward()
                muon.step()
                optimizer.step()

        def vectors(model):
            return torch.optim.AdamW([w for w in model.parameters() if w.dim() == 1])

        assert len(assert_like_plain(device, run, limit, optimizer=vectors).history) == 3

    def test_a_gradient_edited_before_clipping(self, device, limit):
        def run(model, optimizer, _):
            for _ in range(3):
                optimizer.zero_grad()
                mlp_loss(model).backward()
                model[0][0].weight.grad.mul_(100)
                model[1][0].weight.grad = model[1][0].weight.grad + 1
                model[2][0].weight.grad.data = torch.ones(WIDTH, WIDTH, device=TORCH_DEVICE)
                yield nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
                optimizer.step()

        assert_like_plain(device, run, limit, optimizer=sgd)


@at_each_limit
class TestAnyOrder:
    def test_random_branches(self, device, limit):
        def run(model, optimizer, _):
            for _ in range(6):
                optimizer.zero_grad()
                hidden = batch()
                for index in torch.randint(len(model), (int(torch.randint(1, 12, ())),)):
                    hidden = model[index](hidden)
                hidden.square().mean().backward()
                optimizer.step()

        assert_like_plain(device, run, limit)

    def test_generate_before_and_between_steps(self, device, limit):
        def run(model, optimizer, _):
            prompt = torch.tensor([[1, 5, 9]], device=TORCH_DEVICE)
            for mode in (torch.inference_mode, torch.no_grad):
                with mode():
                    yield model.generate(prompt, max_new_tokens=3, use_cache=True, pad_token_id=0)
                steps(model, optimizer, loss_of=llama_loss)

        assert_like_plain(device, run, limit, build=lambda: llama(num_hidden_layers=2))

    def test_forwards_and_backwards_in_any_number(self, device, limit):
        def run(model, optimizer, _):
            for _ in range(2):
                optimizer.zero_grad()
                first, second, _dropped = mlp_loss(model), mlp_loss(model), mlp_loss(model)
                (first + second).backward(retain_graph=True)
                first.backward(inputs=[model[3][0].weight], retain_graph=True)
                yield from torch.autograd.grad(second, list(model[5].parameters()))
                optimizer.step()

        assert_like_plain(device, run, limit)

    def test_a_gradient_penalty(self, device, limit):
        def penalty(model):
            inputs = batch().requires_grad_()
            (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
            return slope.square().mean()

        assert_like_plain(device, lambda m, o, _: steps(m, o, 3, penalty), limit)


def raw_copy(tensor):
    """Reads through the pointer, as a hand-written kernel does."""
    result = torch.empty(tensor.shape, device=tensor.device)
    raw_write(result, tensor)
    return result


def raw_write(target, source):
    if ON_GPU:
        target.untyped_storage().copy_(source.untyped_storage())
    else:
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)


class RawMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs @ raw_copy(weight)

    @staticmethod
    def backward(ctx, gradient):
        inputs, weight = ctx.saved_tensors
        return gradient @ raw_copy(weight).t(), inputs.t() @ gradient


class RawLinear(nn.Linear):
    def forward(self, inputs):
        return RawMatmul.apply(inputs, self.weight).tanh()


class MixedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(256, (WIDTH, WIDTH), dtype=torch.uint8), False)
        self.scale = nn.Parameter(torch.full((WIDTH,), 1e-3))
        self.adapter = nn.Linear(WIDTH, WIDTH, dtype=torch.bfloat16)

    def forward(self, inputs):
        return inputs @ (self.codes * self.scale) + self.adapter(inputs.bfloat16())


def stack_of(block, count=6):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(block() for _ in range(count)))

    return build


def squared_output(model):
    return model(batch()).square().mean()


@at_each_limit
class TestHiddenUses:
    def test_the_head_used_outside_forward(self, device, limit):
        def loss_of(model):
            tokens = torch.randint(128, (2, 8)).to(TORCH_DEVICE)
            logits = model.model(tokens).last_hidden_state @ model.lm_head.weight.T
            return logits.logsumexp(-1).mean() + sum(w.square().sum() for w in model.parameters())

        assert_like_plain(
            device,
            lambda m, o, _: steps(m, o, 2, loss_of),
            limit,
            lambda: llama(num_hidden_layers=2),
        )

    def test_a_function_on_raw_pointers(self, device, limit):
        build = stack_of(lambda: RawLinear(WIDTH, WIDTH, bias=False))
        assert_like_plain(device, lambda m, o, _: steps(m, o, 3), limit, build)

    def test_a_raw_write_inside_use(self, device, limit):
        def run(model, optimizer, rt):
            steps(model, optimizer)
            evict_all(model)
            with rt.use(model[0][0].weight, write=True):
                raw_write(model[0][0].weight, batch(WIDTH))
            evict_all(model)
            steps(model, optimizer)

        assert_like_plain(device, run, limit)

    def test_multihead_attention(self, device, limit):
        def run(model, optimizer, _):
            steps(model, optimizer, 2, lambda m: m(batch().view(2, 4, -1)).square().mean())
            with torch.no_grad():
                yield model.eval()(batch().view(2, 4, -1))

        build = stack_of(lambda: nn.TransformerEncoderLayer(WIDTH, 4, 96, batch_first=True), 4)
        assert_like_plain(device, run, limit, build)

    def test_three_dtypes_in_one_block(self, device, limit):
        assert_like_plain(
            device, lambda m, o, _: steps(m, o, 3, squared_output), limit, stack_of(MixedBlock)
        )


def test_frozen_weights_are_never_written_back(device):
    model = mlp().requires_grad_(False)
    model[0][1].requires_grad_()
    optimizer = torch.optim.AdamW(model[0][1].parameters())
    with twinmem.manage(model, optimizer, device, model_data_limit=weight_bytes(model) // 3) as rt:
        train(model, optimizer, mlp_loss)
        trained_bytes = weight_bytes(model[0][1])
        assert rt.totals.h2d_bytes_by_kind["weight"] > 4 * weight_bytes(model)
        assert rt.totals.d2h_bytes_by_kind["weight"] <= 4 * trained_bytes


@at_each_limit
class TestItFitsTheLoop:
    def test_schedulers_and_parameter_groups(self, device, limit, recwarn):
        def groups(model):
            return torch.optim.AdamW(
                [
                    {"params": model[:2].parameters(), "weight_decay": 0.5},
                    {"params": model[2:6].parameters(), "betas": (0.5, 0.9)},
                ]
            )

        def run(model, optimizer, _):
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=6)
            for _ in range(4):
                steps(model, optimizer, 1)
                schedule.step()
            optimizer.add_param_group({"params": model[6:].parameters()})
            steps(model, optimizer)

        assert_like_plain(device, run, limit, optimizer=groups)
        assert not [w for w in recwarn if "lr_scheduler" in str(w.message)]

    def test_suspend_and_resume(self, device, limit):
        def run(model, optimizer, rt):
            steps(model, optimizer)
            if isinstance(rt, twinmem.Runtime):
                rt.suspend()
                assert rt.model_bytes("device") == 0
                assert rt.model_bytes("host") >= 4 * weight_bytes(model)
            steps(model, optimizer)

        assert_like_plain(device, run, limit)


@pytest.mark.parametrize("share", [None, 2, 4])
def test_two_models_at_once(device, share):
    def run(manage):
        student, teacher = mlp(), mlp(6)
        optimizer = torch.optim.AdamW(student.parameters())
        runtimes = [manage(student, optimizer), manage(teacher, None)]

        def loss_of(model):
            with torch.no_grad():
                pairs = zip(teacher.parameters(), model.parameters(), strict=False)
                torch._foreach_lerp_(*map(list, zip(*pairs, strict=True)), 0.1)
            inputs = batch()
            return (model(inputs) - teacher(inputs).detach()).square().mean()

        train(student, optimizer, loss_of)
        return runtimes, snapshot(student, optimizer), snapshot(teacher)

    most = share and weight_bytes(mlp()) // share
    _, *expected = run(lambda model, _: model.to(TORCH_DEVICE))
    runtimes, *actual = run(lambda m, o: twinmem.manage(m, o, device, model_data_limit=most))
    for rt, mine, plain in zip(runtimes, actual, expected, strict=True):
        assert_same_bits(mine, plain)
        assert (rt.totals.evictions > 0) == bool(share)
        rt.close()
