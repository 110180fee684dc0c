"""The heads of PyTorch's transformers, by what a change of their weights does in PyTorch."""

import copy

import numpy as np
import pytest
from flax import traverse_util
from problems import KEY, unchecked

import simplicity_jax as sj

pytest.importorskip("torchax")
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
TOKENS = np.random.default_rng(0).integers(2, 30, (8, 6))
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
# The configuration, an attention layer, its output projection, and the heads in a group.
FAMILIES = {
    "gpt2": ({}, "h.1.attn", "c_proj", 1),
    "gpt_neox": ({"intermediate_size": 8, "rotary_pct": 0.5}, "layers.1.attention", "dense", 1),
    "bert": ({"intermediate_size": 8}, "encoder.layer.1.attention", "output.dense", 1),
    "bloom": ({}, "h.1.self_attention", "dense", 1),
    "llama": (
        {"num_key_value_heads": 2, "intermediate_size": 8},
        "layers.1.self_attn",
        "o_proj",
        2,
    ),
    "olmo2": ({"intermediate_size": 8}, "layers.1.self_attn", "o_proj", 1),
    "phi3": (
        {"num_key_value_heads": 2, "intermediate_size": 8, "pad_token_id": 0},
        *("layers.1.self_attn", "o_proj", 2),
    ),
    "falcon": ({"multi_query": True}, "h.1.self_attention", "dense", 4),
}


def build(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family][0])
    return transformers.AutoModel.from_config(config).eval()


def moving(mask):
    flat = traverse_util.flatten_dict(mask["params"], sep=".")
    return {name: on for name, on in flat.items() if np.any(on)}


def shaken(module, mask):
    module = copy.deepcopy(module)
    for name, on in moving(mask).items():
        weight = module.get_parameter(name)
        weight.data += torch.randn(weight.shape) * torch.tensor(on)
    return module


@pytest.mark.parametrize("family", FAMILIES)
def test_a_heads_weights_change_only_the_outputs_of_its_group(family):
    module, (_, layer, projection, group) = build(family), FAMILIES[family]
    model = sj.from_torch(module)
    masks = [sj.attention_head(model, layer.replace(".", "/"), head) for head in range(4)]
    if family == "olmo2":  # whose norms run across the heads
        module.layers[1].self_attn.q_norm = module.layers[1].self_attn.k_norm = torch.nn.Identity()

    def outputs(module):
        seen, out = [], module.get_submodule(f"{layer}.{projection}")
        with out.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
            module(torch.tensor(TOKENS))
        return seen[0].reshape(-1, 4, 4)

    for head, mask in enumerate(masks):
        changed = (outputs(shaken(module, mask)) - outputs(module)).abs().amax((0, 2)) > 1e-5
        assert changed.tolist() == [other // group == head // group for other in range(4)]
        # What the projection reads of the other heads stays as it is.
        others = torch.ones(4, 4).index_fill(0, torch.tensor(head), 0).reshape(1, 16)
        before, after = (
            x.get_submodule(f"{layer}.{projection}") for x in (module, shaken(module, mask))
        )
        assert torch.equal(before(others), after(others))
    # Together the heads hold all of the projections, but for the last bias.
    held = {name: np.any([moving(x)[name] for x in masks], 0) for name in moving(masks[0])}
    assert all(on.all() for on in held.values())
    wanted = {name for name, _ in module.get_submodule(layer).named_parameters(layer)}
    assert {x for x in wanted if "norm" not in x.lower()} - {f"{layer}.{projection}.bias"} == set(
        held
    )


@pytest.mark.parametrize("options", [{}, {"kdim": 6, "vdim": 6, "add_bias_kv": True}])
def test_a_stock_attention_layer(options):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(8, 2, batch_first=True, **options)
    module.out_proj.weight.data = torch.eye(8)
    query, memory = torch.randn(3, 5, 8), torch.randn(3, 5, module.kdim)
    mask = sj.attention_head(sj.from_torch(module), "", 1)
    assert mask["params"]["out_proj"].pop("weight").tolist() == [[False] * 4 + [True] * 4] * 8
    before, after = (x(query, memory, memory)[0] for x in (module, shaken(module, mask)))
    assert ((after - before).abs().amax((0, 1)) > 1e-5).tolist() == [False] * 4 + [True] * 4


class Attention(torch.nn.Module):
    """As people write it themselves, with no attribute that counts the heads."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = torch.nn.Linear(8, 24), torch.nn.Linear(8, 8)

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.out(
            torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        )


def mean_square(model, x):
    return (model(x) ** 2).mean((1, 2))


@unchecked
def test_heads_are_found_from_the_loss_in_ones_own_layer_and_in_a_stock_block():
    block = torch.nn.TransformerEncoderLayer(8, 2, 4, batch_first=True)
    model = sj.from_torch(torch.nn.Sequential(Attention(), block))
    with pytest.raises(ValueError, match="Call the model once"):
        sj.attention_head(model, "0", 0)
    x = np.random.default_rng(0).standard_normal((16, 3, 8), np.float32)
    found = sj.llc_by_head(KEY, mean_square, model, x, localization=100.0, num_steps=40)
    assert set(found) == {f"{layer}/head_{i}" for layer in ("0", "1/self_attn") for i in (0, 1)}
    assert all(result.plan["dimension"] == 3 * (32 + 4) + 32 for result in found.values())


def hidden_size(model, tokens):
    return (model(tokens, use_cache=False).last_hidden_state[..., 0] - 1) ** 2


@unchecked
def test_heads_mlps_and_embeddings_are_parts_of_a_study():
    model, options = sj.from_torch(build("gpt2")), {"localization": 1e4, "num_steps": 40}
    heads = sj.study(KEY, hidden_size, model, TOKENS, by="head", mask="h/1", **options)
    assert heads.part.values.tolist() == ["all", *(f"h/1/attn/head_{i}" for i in range(4))]
    parts = {"head": sj.attention_head(model, "h/1/attn", 2), "mlp": "h/0/mlp", "tokens": "wte"}
    mixed = sj.study(KEY, hidden_size, model, TOKENS, by=parts, **options)
    assert np.isfinite(mixed.llc).all()
    assert mixed.llc.sel(part="head").item() == heads.llc.sel(part="h/1/attn/head_2").item()
