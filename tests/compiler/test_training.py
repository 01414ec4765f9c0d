"""Whole training steps, captured by the monitor and compiled, against plain Python."""

import pytest
import torch
from compiler.training import Trainers
from versions import needs_script

OPTIMISERS = {
    "SGD": "momentum=0.9, dampening=0.1, weight_decay=0.01",
    "Adam": "weight_decay=0.01, amsgrad=True",
    "AdamW": "maximize=True",
    "RMSprop": "momentum=0.5, centered=True",
    "Adagrad": "lr_decay=0.01, weight_decay=0.01",
}

REGRESSION = """
    x, y = torch.randn(2, 16, 4, dtype=torch.float64)
    models = [nn.Linear(4, 4).double() for _ in makers]
    optimisers = [make(model.parameters()) for make, model in zip(makers, models)]

    def run(step):
        losses = torch.stack([F.mse_loss(model(x).tanh(), y) for model in models])
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 0.01 / (1 + step / 50)
            optimiser.zero_grad()
        losses.sum().backward()
        for optimiser in optimisers:
            optimiser.step()
        return losses.detach()
"""


def regression(form, options=OPTIMISERS):
    makers = [f"lambda p: torch.optim.{name}(p, {form}, {more})" for name, more in options.items()]
    return f"\n    makers = [{', '.join(makers)}]{REGRESSION}"


@pytest.mark.parametrize("form", ["foreach=False", "foreach=True", "fused=True"])
def test_200_steps_of_each_optimiser_in_float64(form):
    options = {k: v for k, v in OPTIMISERS.items() if (k, form) != ("RMSprop", "fused=True")}
    Trainers(regression(form, options)).train(200, rtol=0, atol=1e-8)


CLASSIFIER = """
    images, labels = torch.randn(8, 3, 9, 8), torch.randint(5, (8,))
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 1), nn.MaxPool2d(3, 1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 5)),
    )
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True, fused=True)

    def run(step):
        optimiser.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        return loss.detach(), norm
"""


def test_batch_norm_dropout_pooling_and_clipping_and_then_a_bad_label():
    trainers = Trainers(CLASSIFIER).train(8)
    trainers.change("labels[3] = 5").fail(IndexError).change("labels[3] = 4").train(2)


def test_embeddings_attention_and_accumulated_gradients():
    source = """
        tokens = torch.randint(11, (4, 7))
        model = nn.Sequential(
            nn.Embedding(11, 8, padding_idx=0),
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True),
            nn.Linear(8, 11),
        ).double()
        model[2].weight = model[0].weight
        optimiser = torch.optim.SGD(model.parameters(), 0.1)

        def run(step):
            F.cross_entropy(model(tokens[:2, :-1]).mT, tokens[:2, 1:]).backward()
            F.cross_entropy(model(tokens[2:, :-1]).mT, tokens[2:, 1:]).backward()
            optimiser.step()
            optimiser.zero_grad(set_to_none=False)
    """
    Trainers(source).train(6)


PENALTY = """
    x = torch.randn(16, 2, requires_grad=True)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1, bias=False))
    model[0].weight.data = model[0].weight.data.T.contiguous().T

    def run(step):
        model.zero_grad()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        (slope + bend * (1 / (step + 1))).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 / (step + 1) * weight.grad
"""

AUTOCAST = """
    x, y = torch.randn(2, 16, 8)
    model = nn.Linear(8, 8)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def run(step):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model(model(x).relu())
        (hidden.float() @ y.T).square().mean().backward()
        optimiser.step()
        return hidden.detach()
"""


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_derivatives_of_derivatives_and_a_transposed_weight(backend):
    Trainers(PENALTY, backend).train(8)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_autocast_around_the_forward_pass(backend):
    Trainers(AUTOCAST, backend).train(5, rtol=2e-2, atol=2e-3)


def test_a_backend_that_runs_the_module_as_it_is():
    Trainers(regression("foreach=True"), lambda module, _: module).train(10, rtol=0, atol=1e-12)


@needs_script
def test_script_declines_a_backward_pass():
    trainers = Trainers(PENALTY, "script")
    trainers.train(5, reason="TorchScript can't trace a backward pass")
    assert torch.is_grad_enabled()


RECURRENT = """
    layer, x = nn.LSTM(4, 8, num_layers=2), torch.randn(5, 3, 4)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)

    def run(step):
        optimiser.zero_grad()
        layer(x)[0].square().mean().backward()
        optimiser.step()
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN's LSTM")
def test_a_step_with_a_recurrent_kernel_runs_eagers_kernels():
    reason = "torch can't predict what mkldnn_rnn_layer saves"
    Trainers(RECURRENT).train(8, reason, rtol=0, atol=0)


UPDATE = """
    weights = [torch.randn(3), torch.randn(2, 2)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimiser = torch.optim.SGD(weights, 0.1, momentum=0.9, FORM=True)

    def run(step):
        optimiser.step()
"""


@pytest.mark.parametrize(
    ("form", "reason"), [("foreach", None), ("fused", "TorchScript would leave out a fused update")]
)
@needs_script
def test_script_with_an_update_by_itself(form, reason):
    Trainers(UPDATE.replace("FORM", form), "script").train(5, reason)


def test_a_backend_of_torch_compile_follows_a_schedule():
    Trainers(regression("foreach=True"), "aot_eager").train(10, rtol=0, atol=1e-12)
