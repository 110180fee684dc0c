import jax
import numpy as np
import pytest
from flax import traverse_util
from problems import KEY, exact_llc

import simplicity_jax as sj

pytest.importorskip("torchax")
torch = pytest.importorskip("torch")
nn, prune = torch.nn, pytest.importorskip("torch.nn.utils.prune")
IMAGES = np.random.default_rng(0).standard_normal((16, 2, 5, 5), np.float32)


class Net(nn.Module):
    """With batch statistics, dropout, a tie, a frozen layer and tensors that are no buffers."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout())
        self.first, self.second, self.frozen = (nn.Linear(3, 3) for _ in range(3))
        self.second.weight, self.scale = self.first.weight, torch.rand(3)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = self.frozen(self.body(x).mean((2, 3)))
        return self.second(self.first(x) * self.scale) + torch.arange(3)


def test_outputs_and_gradients_are_those_of_pytorch_in_evaluation_mode():
    module = Net()
    module(torch.tensor(2 * IMAGES + 1))
    model = sj.from_torch(module)
    assert module.training
    wanted = module.eval()(torch.tensor(IMAGES)).square().mean()
    wanted.backward()
    loss, gradient = jax.jit(jax.value_and_grad(lambda m, x: (m(x) ** 2).mean(), allow_int=True))(
        model, IMAGES
    )
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    for name, weight in module.named_parameters():
        found = gradient.params if weight.requires_grad else gradient.constants
        for key in name.split("."):
            found = found[key]
        if weight.requires_grad:
            np.testing.assert_allclose(found, weight.grad, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_the_weights_move():
    model = sj.from_torch(Net())
    options = {"localization": 10.0, "sampler": sj.samplers.sgld(1e-3), "num_steps": 20}
    watched = {"params": lambda m: m.params["first"]["weight"]}
    watched["constants"] = lambda m: sum(x.sum() for x in jax.tree.leaves(m.constants))
    found = sj.estimate_llc(
        KEY, lambda m, x: (m(x) ** 2).mean(), model, IMAGES, observables=watched, **options
    ).observables
    assert np.ptp(found["params"], axis=1).all() and not np.ptp(found["constants"])


def test_an_operation_that_torchax_gets_wrong_is_refused():
    model = sj.from_torch(nn.Sequential(nn.Conv2d(2, 2, 1), nn.AvgPool2d(2, ceil_mode=True)))
    with pytest.raises(ValueError, match="different outputs"):
        jax.jit(lambda m, x: m(x))(model, IMAGES)


def test_bad_modules():
    with pytest.raises(TypeError, match="Module; got OrderedDict"):
        sj.from_torch(Net().state_dict())
    with pytest.raises(ValueError, match="requires_grad_"):
        sj.from_torch(Net().requires_grad_(False))


def summed(model, tokens):
    return model(tokens).sum((1, 2)) ** 2 / 2


def test_the_row_for_padding_stays_fixed():
    module, rng = nn.Embedding(9, 1, padding_idx=-1), np.random.default_rng(0)
    nn.init.zeros_(module.weight)
    tokens = rng.integers(8, size=(2000, 3))
    tokens[:60, -1] = 8
    counts = (tokens[..., None] == np.arange(8)).sum(1)
    exact = exact_llc(np.linalg.eigvalsh(counts.T @ counts / 2000), 2000 / np.log(2000))
    found = sj.estimate_llc(KEY, summed, sj.from_torch(module), tokens, localization=1.0).check()
    assert found.llc == pytest.approx(exact, rel=0.05)


def twice():
    shared = nn.Linear(5, 5)
    return nn.Sequential(shared, nn.Tanh(), shared)


def pruned():
    return prune.l1_unstructured(nn.Linear(5, 3), "weight", 0.5)


def tied_to_padding():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(2, 3, padding_idx=0), nn.Linear(3, 2)
            self.head.weight = self.embed.weight

        def forward(self, x):
            return self.head(self.embed((x > 0).long()) + 1)

    return Tied()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        twice,
        pruned,
        tied_to_padding,
        lambda: nn.utils.weight_norm(nn.Linear(5, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
    ],
)
def test_shared_and_derived_weights_have_pytorchs_gradients(make):
    model = sj.from_torch(module := make())
    module(torch.tensor(IMAGES)).square().mean().backward()
    found = jax.grad(lambda w: (model.replace(params=w)(IMAGES) ** 2).mean())(model.params)
    found = traverse_util.flatten_dict(found, sep=".")
    assert found.keys() == dict(module.named_parameters()).keys()
    for name, weight in module.named_parameters():
        np.testing.assert_allclose(found[name], weight.grad, atol=1e-5)


def test_checkpoints_share_a_program_unless_their_modules_differ():
    run, traced = jax.jit(lambda m: traced.append(1) or m(IMAGES)), []
    for slope, count in ((0.1, 1), (0.1, 1), (0.2, 2)):
        module = nn.Sequential(nn.Linear(5, 3), nn.LeakyReLU(slope))
        wanted = module(torch.tensor(IMAGES)).detach()
        np.testing.assert_allclose(run(sj.from_torch(module)), wanted, atol=1e-5)
        assert len(traced) == count
