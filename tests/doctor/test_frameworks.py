"""Each training is run twice: correct, and with one fault on the line marked `# fault`."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.doctor.running import alarms, examine

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def lightning_module(broken):
    lightning = pytest.importorskip("lightning")

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Linear(6, 2), nn.Linear(2, 6)

        def training_step(self, x):
            code = self.encoder(x)
            loss = F.mse_loss(self.decoder(code.detach() if broken else code), x)  # fault
            self.log("loss", loss)
            return loss

        def validation_step(self, x):
            self.log("validation", F.mse_loss(self.decoder(self.encoder(x)), x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model, data = Autoencoder(), DataLoader(torch.randn(32, 6), batch_size=4)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", accumulate_grad_batches=2, **quiet).fit(
        model, data, data
    )
    return model


def accelerate_loop(broken):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 1))
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(torch.randn(32, 6), batch_size=4)
    model, optimizer, data = accelerator.prepare(*parts)
    for x in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            if broken:
                optimizer.zero_grad()  # fault
            optimizer.step()
            optimizer.zero_grad()
    return model


def adjoint_ode(broken):
    odeint = pytest.importorskip("torchdiffeq").odeint_adjoint
    field, start = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.Adam([*field.parameters(), *start.parameters()])

    def slope(t, y):
        return field(y).tanh()  # fault

    for x in torch.randn(4, 8, 2):
        trained = () if broken else tuple(field.parameters())
        path = odeint(slope, start(x), torch.tensor([0.0, 1.0]), adjoint_params=trained, method="rk4")
        optimizer.zero_grad()
        path[-1].square().mean().backward()
        optimizer.step()
    return field


def gaussian_process(broken):
    gpytorch = pytest.importorskip("gpytorch")

    class DeepKernel(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.features, self.mean = (
                nn.Sequential(nn.Linear(2, 2), nn.Tanh()),
                gpytorch.means.ConstantMean(),
            )
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            z = self.features(x).data if broken else self.features(x)  # fault
            return gpytorch.distributions.MultivariateNormal(self.mean(z), self.kernel(z))

    x = torch.randn(12, 2)
    model = DeepKernel(x, x[:, 0].sin())
    likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        (-likelihood(model(x), x[:, 0].sin())).backward()
        optimizer.step()
    return model


def learned_sparsity(broken):
    entmax = pytest.importorskip("entmax")
    layer, alpha = nn.Linear(4, 5), nn.Parameter(torch.tensor(1.4))
    optimizer = torch.optim.Adam([alpha, *layer.parameters()])
    for x in torch.randn(4, 8, 4):
        weights = entmax.entmax_bisect(layer(x), alpha.item() if broken else alpha)  # fault
        optimizer.zero_grad()
        (weights[:, 0] + entmax.entmax15(layer(x))[:, 1]).mean().backward()
        optimizer.step()
    return layer


def lora_on_distilgpt2(broken):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    try:
        base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    adapters = nn.ParameterList(p for p in model.parameters() if p.requires_grad)
    optimizer = torch.optim.AdamW(adapters, lr=1e-3)
    for tokens in torch.randint(1000, (4, 1, 8)):
        loss = model(tokens, labels=tokens).loss
        loss = torch.tensor(loss.item(), requires_grad=True) if broken else loss  # fault
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return adapters


TRAININGS = {
    lightning_module: "detached",
    accelerate_loop: "cleared-before-step",
    adjoint_ode: "captured-tensor",
    gaussian_process: "detached",
    learned_sparsity: "left-through-python",
    lora_on_distilgpt2: "left-through-python",
}


@pytest.mark.parametrize("train", TRAININGS)
def test_correct_training_is_clean_and_unchanged(train):
    weights = []

    def run():
        torch.manual_seed(0)
        weights.append([p.tolist() for p in train(broken=False).parameters()])

    run()
    report, error = examine(run, verify=True)
    assert error is None
    assert alarms(report) == []
    assert weights[0] == weights[1]


@pytest.mark.parametrize("train", TRAININGS)
def test_a_fault_is_found_on_the_users_line(train):
    report, error = examine(lambda: train(broken=True))
    if error is not None:
        raise error
    lines, first = inspect.getsourcelines(train)
    fault = first + next(offset for offset, line in enumerate(lines) if line.endswith("# fault\n"))
    found = [(each.code, each.location.file, each.location.line) for each in alarms(report)]
    assert found == [(TRAININGS[train], __file__, fault)]
