"""The penalty studies end to end at smoke scale, on small files written here."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy.signal import correlate
from scipy.special import erf, softmax
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from benchmarks import cli
from benchmarks.common import resnet
from benchmarks.common.bert import Bert, load_pretrained
from benchmarks.common.files import StudyError
from benchmarks.studies import penalty_images, penalty_ppo, penalty_shift, penalty_text

WIDTH = 8


@pytest.fixture(scope="module")
def bert_dir(tmp_path_factory):
    """A random BERT of two layers, in the files and under the names that the hub uses."""
    folder, rng = tmp_path_factory.mktemp("bert"), np.random.default_rng(0)
    words = ["[PAD]", "[CLS]", "good", "bad", "word"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A", special_tokens=[("[CLS]", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "vocab_size": len(words),
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": WIDTH,
        "max_position_embeddings": 16,
        "layer_norm_eps": 1e-12,
        "hidden_dropout_prob": 0.1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        f"embeddings.{name}_embeddings.weight": rng.normal(size=(rows, WIDTH))
        for name, rows in (("word", len(words)), ("position", 16), ("token_type", 2))
    }
    norms = ["embeddings"]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for part in (
            *(f"attention.self.{name}" for name in ("query", "key", "value")),
            *(f"{name}.dense" for name in ("attention.output", "intermediate", "output")),
        ):
            tensors[f"{layer}.{part}.weight"] = rng.normal(0, 0.3, (WIDTH, WIDTH))
            tensors[f"{layer}.{part}.bias"] = rng.normal(0, 0.1, WIDTH)
    for name in norms:
        tensors[f"{name}.LayerNorm.gamma"] = rng.normal(1, 0.1, WIDTH)
        tensors[f"{name}.LayerNorm.beta"] = rng.normal(0, 0.1, WIDTH)
    stored = {f"bert.{name}": value.astype(np.float32) for name, value in tensors.items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def resnet_dir(tmp_path_factory):
    """A random ResNet of two blocks, under timm's names."""
    folder, rng, tensors = tmp_path_factory.mktemp("resnet"), np.random.default_rng(0), {}
    for convolution, norm, shape in (
        ("conv1", "bn1", (8, 3, 7, 7)),
        ("layer1.0.conv1", "layer1.0.bn1", (8, 8, 3, 3)),
        ("layer1.0.conv2", "layer1.0.bn2", (8, 8, 3, 3)),
        ("layer2.0.conv1", "layer2.0.bn1", (16, 8, 3, 3)),
        ("layer2.0.conv2", "layer2.0.bn2", (16, 16, 3, 3)),
        ("layer2.0.downsample.0", "layer2.0.downsample.1", (16, 8, 1, 1)),
    ):
        tensors[f"{convolution}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        for part, centre in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 0.5)):
            tensors[f"{norm}.{part}"] = rng.normal(centre, 0.1, shape[0])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def run(study, data_dir, out, *options):
    study.main(["--scale", "smoke", "--data-dir", str(data_dir), "--out", str(out), *options])
    (folder,) = out.iterdir()
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((folder / "results.json").read_text())
    assert results["format_version"] == 2
    losses = [method["runs"][0]["loss"] for method in results["methods"].values()]
    assert np.isfinite(losses).all() and len(set(losses)) == len(losses)
    return results["methods"]


@pytest.mark.filterwarnings("ignore:The top quarter")
def test_images(data_dir, tmp_path):
    changes = ["depth=0", "epochs=40", "seeds=[1]", "num_candidates=1", "measured_paths=128"]
    methods = run(penalty_images, data_dir, tmp_path, "--set", *changes)
    assert list(methods) == list(penalty_images.METHODS)
    assert all(method["summary"]["accuracy"]["mean"] > 60 for method in methods.values())
    degree = {
        name: method["summary"]["effective_degree"]["mean"] for name, method in methods.items()
    }
    assert degree["ed"] < degree["plain"]


@pytest.mark.parametrize(("frozen", "only"), [(2, ["plain", "mixup"]), (0, ["ed"])])
def test_text(data_dir, bert_dir, tmp_path, frozen, only):
    changes = [f"frozen_stages={frozen}", "learning_rate=0.03", "train_size=64", "epochs=10"]
    options = ["--model", str(bert_dir), "--methods", *only, "--set", *changes]
    methods = run(penalty_text, data_dir, tmp_path, *options)
    assert all(methods[name]["summary"]["matthews"]["mean"] > 80 for name in only)


def test_shift(data_dir, resnet_dir, tmp_path):
    options = ["--model", str(resnet_dir), "--set", "side=8", "epochs=20", "learning_rate=0.01"]
    methods = run(penalty_shift, data_dir, tmp_path, *options)
    plain, penalized = (methods[name]["summary"]["accuracy_curve"] for name in ("plain", "ed"))
    assert plain["mean"][0] == penalized["mean"][0] > 30  # one linear probe starts every run
    assert plain["std"][0] == 0 and plain["mean"][-1] > max(plain["mean"][0], 90)
    assert methods["plain"]["summary"]["shifted_accuracy"]["mean"] < plain["mean"][-1]


def reference_resnet(tensors, image):
    """One image, channels first, in SciPy."""

    def unit(x, convolution, norm, stride=1):
        kernels = tensors[f"{convolution}.weight"]
        x = np.pad(x, [(0, 0), *[(kernels.shape[-1] // 2,) * 2] * 2])
        x = np.stack([correlate(x, kernel, "valid")[0, ::stride, ::stride] for kernel in kernels])
        x = (x.T - tensors[f"{norm}.running_mean"]) / (tensors[f"{norm}.running_var"] + 1e-5) ** 0.5
        return (x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]).T

    x = np.pad(unit(image, "conv1", "bn1", 2).clip(0), [(0, 0), (1, 1), (1, 1)])
    x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2].max((3, 4))
    for block, stride in (("layer1.0", 1), ("layer2.0", 2)):
        hidden = unit(x, f"{block}.conv1", f"{block}.bn1", stride).clip(0)
        if stride == 2:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + unit(hidden, f"{block}.conv2", f"{block}.bn2")).clip(0)
    return x.mean((1, 2))


@pytest.mark.parametrize("side", [18, 40])  # small maps are convolved in another way
def test_resnet_matches_scipy(resnet_dir, side):
    image = np.random.default_rng(0).random((side, side, 3))
    found = jax.jit(resnet.features)(resnet.load_resnet(str(resnet_dir)), image[None])
    tensors = safetensors.numpy.load_file(resnet_dir / "model.safetensors")
    scaled = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = reference_resnet(tensors, scaled.transpose(2, 0, 1))
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_ppo(tmp_path):
    changes = ["side=5", "iterations=80", "environments=32", "widths=[64]", "epochs=3", "seeds=[1]"]
    methods = run(penalty_ppo, tmp_path, tmp_path, "--set", *changes, "num_candidates=1")
    for method in methods.values():  # on this ring of 8 cells a random walk earns about 0.2
        assert method["summary"]["train_return"]["mean"] > 0.5


def test_advantages_stop_at_the_end_of_an_episode():
    rewards, values = np.array([[0.0], [1.0], [0.0]]), np.array([[0.2], [0.4], [0.1], [0.6]])
    found = penalty_ppo.estimate_advantages(rewards, rewards > 0, values, discount=0.5)
    np.testing.assert_allclose(found[:, 0], [0.5 * 0.95 * 0.6, 0.6, 0.2], atol=1e-6)


def reference_bert(tensors, tokens):
    """One unpadded sentence, in NumPy, straight from the stored tensors."""

    def dense(name, x):
        return x @ tensors[f"bert.{name}.weight"].T + tensors[f"bert.{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * tensors[f"bert.{name}.LayerNorm.gamma"] + tensors[f"bert.{name}.LayerNorm.beta"]

    lookups = {"word": tokens, "position": np.arange(len(tokens)), "token_type": 0}
    rows = [tensors[f"bert.embeddings.{name}_embeddings.weight"][i] for name, i in lookups.items()]
    x = norm("embeddings", sum(rows))
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        parts = [dense(f"{layer}.attention.self.{name}", x) for name in ("query", "key", "value")]
        heads = zip(*(np.hsplit(part, 2) for part in parts), strict=True)
        attended = np.hstack([softmax(q @ k.T / 2, axis=1) @ v for q, k, v in heads])
        x = norm(
            f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", attended)
        )
        hidden = dense(f"{layer}.intermediate.dense", x)
        hidden = hidden * (1 + erf(hidden / 2**0.5)) / 2
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", hidden))
    return x


def test_padded_encoder_matches_numpy(bert_dir):
    pretrained = load_pretrained(str(bert_dir))
    head = {"kernel": np.eye(WIDTH), "bias": np.zeros(WIDTH)}

    def first_token(model, tokens, present):
        return model.classify(model.embed(tokens, present))

    model, variables = (
        Bert(pretrained.config, WIDTH),
        {"params": pretrained.params | {"head": head}},
    )
    inputs = pretrained.tokenize(np.array(["good word bad"]), length=7)
    found = jax.jit(lambda: model.apply(variables, *inputs, method=first_token))()
    tensors = safetensors.numpy.load_file(bert_dir / "model.safetensors")
    np.testing.assert_allclose(found[0], reference_bert(tensors, [1, 2, 4, 3])[0], atol=1e-4)


def test_distilbert_is_bert_without_segments(bert_dir, tmp_path):
    names = {
        "bert.": "distilbert.",
        "encoder": "transformer",
        "attention.self.query": "attention.q_lin",
        "attention.self.key": "attention.k_lin",
        "attention.self.value": "attention.v_lin",
        "attention.output.dense": "attention.out_lin",
        "attention.output.LayerNorm": "sa_layer_norm",
        "intermediate.dense": "ffn.lin1",
        "output.dense": "ffn.lin2",
        "output.LayerNorm": "output_layer_norm",
    }
    tensors = safetensors.numpy.load_file(bert_dir / "model.safetensors")
    del tensors["bert.embeddings.token_type_embeddings.weight"]
    for old, new in names.items():
        tensors = {name.replace(old, new): value for name, value in tensors.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    config = {"model_type": "distilbert", "activation": "gelu", "vocab_size": 5, "dim": WIDTH}
    config |= {"n_layers": 2, "n_heads": 2, "hidden_dim": WIDTH, "dropout": 0.1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 16}))
    shutil.copy(bert_dir / "tokenizer.json", tmp_path)
    distilled, bert = load_pretrained(str(tmp_path)), load_pretrained(str(bert_dir))
    bert.params["embeddings"]["segment"] = np.zeros(WIDTH)
    assert distilled.config == bert.config
    jax.tree.map(np.testing.assert_array_equal, distilled.params, bert.params)


def test_trimming_drops_only_padding():
    present = np.arange(12) < np.array([[2], [4]])
    batch = penalty_text.Examples(7 * present, present, np.zeros(2)).trimmed(3)
    assert batch.tokens.shape == (2, 6) and batch.tokens.sum() == 7 * batch.present.sum() == 42


@pytest.mark.parametrize("load", [load_pretrained, resnet.load_resnet])
def test_missing_model_says_where_to_get_one(tmp_path, load):
    with pytest.raises(StudyError, match=r"huggingface\.co"):
        load(str(tmp_path))


def test_missing_data_ends_with_a_message(tmp_path):
    with pytest.raises(SystemExit, match=r"data_batch_1\.bin.*Download"):
        cli.main(["penalty-images", "--data-dir", str(tmp_path)])
