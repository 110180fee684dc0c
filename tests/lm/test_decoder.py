import errno
import json
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from huggingface_hub import errors
from problems import KEY
from safetensors.numpy import load_file, save_file

import simplicity_jax as sj
from simplicity_jax._src.lm import decoder, families

RECORDED = json.loads(tiny.RECORDED.read_text())


@pytest.mark.parametrize("case", RECORDED)
def test_losses_and_logits_equal_those_of_transformers(case, tmp_path):
    @jax.jit
    def both(model, tokens):
        logits = sj.lm.next_logits(model, sj.lm.embed(model, tokens))
        return sj.lm.token_losses(model, tokens), logits[0, :: tiny.LOGIT_STRIDE]

    losses, logits = both(sj.lm.load(tiny.write(tmp_path, case)), tiny.TOKENS)
    np.testing.assert_allclose(losses, RECORDED[case]["losses"], atol=1e-4)
    np.testing.assert_allclose(logits, RECORDED[case]["logits"], atol=1e-4)


def test_every_family_is_recorded():
    assert {x["config"]["model_type"] for x in RECORDED.values()} == set(families.FAMILIES)


def test_null_turns_off_what_absence_leaves_on(tmp_path):
    def architecture(case, **config):
        return sj.lm.load(tiny.write(tmp_path, case, **config)).architecture

    assert architecture("gemma2").logit_cap == 30
    assert architecture("gemma2", final_logit_softcapping=None).logit_cap is None
    assert architecture("mistral", sliding_window=None).windows == ()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float64])
def test_shards_of_any_float_type_and_old_names(dtype, tmp_path):
    expected = jax.tree.map(lambda x: np.asarray(x).astype(dtype), sj.lm.load(tiny.write(tmp_path)))
    arrays = load_file(tmp_path / "model.safetensors") | {"h.0.attn.bias": np.tri(4)}
    (tmp_path / "model.safetensors").unlink()
    arrays = {name.removeprefix("transformer."): x.astype(dtype) for name, x in arrays.items()}
    shards = {name: f"part{i % 2}.safetensors" for i, name in enumerate(arrays)}
    for shard in set(shards.values()):
        save_file({k: x for k, x in arrays.items() if shards[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for found, wanted in zip(*map(jax.tree.leaves, (sj.lm.load(tmp_path), expected)), strict=True):
        np.testing.assert_array_equal(found, wanted.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("gpt2", "model_type", "mixtral"),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "mish"),
        ("gpt2", "auto_map", {"AutoModel": "own.Model"}),
        ("gpt2", "n_head", 0),
        ("gpt2-untied", "tie_word_embeddings", True),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 2}),
        ("llama", "quantization_config", {"bits": 4}),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "hidden_size", None),
        ("qwen2", "layer_types", ["sliding_attention"] * 2),
        ("qwen3", "layer_types", ["linear_attention"] * 2),
        ("qwen3", "num_key_value_heads", 3),
        ("olmo2", "layer_types", ["sliding_attention"] * 2),
        ("gemma2", "final_logit_softcapping", 0),
        ("gemma2", "hidden_activation", "mish"),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "sliding_window", None),
        ("gemma3-by-type", "rope_parameters", {"sliding_attention": {"rope_type": "dynamic"}}),
        ("neo", "attention_types", [[["global", "local"], 2]]),
        ("neo", "window_size", 0),
        ("phi", "qk_layernorm", True),
        ("phi3", "rope_scaling", {"type": "longrope", "short_factor": [1, 1, 1]}),
        ("phi3", "auto_map", {"AutoModel": "own.Model"}),
        ("smollm3", "no_rope_layers", [1]),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(case, field, value, tmp_path):
    with pytest.raises(ValueError, match=field):
        sj.lm.load(tiny.write(tmp_path, case, **{field: value}))


def test_files_that_do_not_fit_are_refused(tmp_path):
    for changes, message in (
        ({"change": lambda arrays: arrays | {"score.weight": np.ones(3)}}, "score.weight"),
        ({"change": lambda arrays: {k: x.astype(np.int8) for k, x in arrays.items()}}, "is I8"),
        ({"n_layer": 3}, "lack the tensor h.2"),
        ({"n_layer": 1}, "no use for.*h.1"),
        ({"n_positions": 9}, "wpe.weight is F32"),
    ):
        with pytest.raises(ValueError, match=message):
            sj.lm.load(tiny.write(tmp_path, **changes))
    with pytest.raises(ValueError, match="is a folder"):
        sj.lm.load(tmp_path, revision="step1")
    (tmp_path / "model.safetensors").write_bytes(b"short")
    with pytest.raises(ValueError, match="damaged"):
        sj.lm.load(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        sj.lm.load(tmp_path)


def test_a_name_and_revision_go_to_the_hub(tmp_path, monkeypatch):
    def download(name, file, revision):
        return tmp_path / name / revision / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    tiny.write(tmp_path / "lab/model/step8", "neox")
    assert "gpt_neox, 2 layers of 2 heads" in repr(sj.lm.load("lab/model", revision="step8"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError("Consistency check failed"), "model.safetensors from lab/model broke off"),
        (RuntimeError("peer closed connection"), "broke off.*peer closed"),
        (errors.LocalEntryNotFoundError("no route"), "could not be reached"),
    ],
)
def test_a_download_that_breaks_off_says_so(error, message, tmp_path, monkeypatch):
    def download(name, file, revision):
        if file == "config.json":
            return tiny.write(tmp_path) / file
        raise error if file == "model.safetensors" else errors.EntryNotFoundError(file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ConnectionError, match=message):
        sj.lm.load("lab/model")


def test_a_tied_matrix_may_be_stored_as_the_head(tmp_path):
    def rename(arrays):
        return {"lm_head.weight" if "wte" in name else name: x for name, x in arrays.items()}

    model = sj.lm.load(tiny.write(tmp_path, change=rename))
    losses = sj.lm.token_losses(model, tiny.TOKENS)
    np.testing.assert_allclose(losses, RECORDED["gpt2"]["losses"], atol=1e-4)
    assert model.unembedding is None


@pytest.mark.parametrize("case", ["gpt2", "gemma3"])
def test_padding_changes_no_real_token(case, tmp_path):
    model, row = sj.lm.load(tiny.write(tmp_path, case)), tiny.TOKENS[0, :6]
    padded = np.array([np.pad(row, ends, constant_values=-1) for ends in ((0, 3), (2, 1))])
    losses, wanted = np.array(sj.lm.token_losses(model, padded)), RECORDED[case]["losses"][0][:5]
    np.testing.assert_allclose(losses[np.isfinite(losses)], 2 * wanted, atol=1e-4)
    assert sj.lm.loss(model, padded).mean() == pytest.approx(np.mean(wanted), abs=1e-4)
    last = jax.jit(lambda m, x: jax.nn.log_softmax(sj.lm.next_logits(m, sj.lm.embed(m, x))))
    following = -last(model, padded)[:, tiny.TOKENS[0, 6]]
    np.testing.assert_allclose(following, RECORDED[case]["losses"][0][5], atol=1e-4)


def test_logits_in_parts_give_the_same_gradient(tmp_path, monkeypatch):
    model = sj.lm.load(tiny.write(tmp_path))
    tokens = np.where(np.arange(9) < [[9], [4]], tiny.TOKENS, -1)

    def gradient():
        decoder._token_losses.clear_cache()
        traced = jax.jit(jax.grad(lambda model: sj.lm.loss(model, tokens).mean())).trace(model)
        return "16,256]" in str(traced.jaxpr), traced.lower().compile()(model).embedding

    whole = gradient()
    monkeypatch.setattr(decoder, "_MOST_LOGITS", 5 * 256)
    in_parts = gradient()
    decoder._token_losses.clear_cache()
    assert whole[0] and not in_parts[0] and np.isfinite(whole[1]).all()
    np.testing.assert_allclose(in_parts[1], whole[1], atol=1e-5)


def test_bad_tokens(tmp_path):
    model = sj.lm.load(tiny.write(tmp_path))
    for tokens, message in (
        ([[1, 256]], "own tokenizer"),
        (np.ones((1, 65), int), "2 to 64"),
        ([1, 2], "of shape"),
        ([[1.0, 2.0]], "integers"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            sj.lm.token_losses(model, tokens)
    unknown = np.array([[1, 256], [256, 1], [1, -100], [-100, 1]])
    assert np.isnan(jax.jit(sj.lm.token_losses)(model, unknown)).all()


@pytest.mark.parametrize("case", RECORDED)
def test_a_head_takes_its_own_weights_and_those_of_its_group(case, tmp_path):
    model = sj.lm.load(tiny.write(tmp_path, case))
    head, group = model.architecture.num_heads // 2, model.architecture.num_groups // 2
    mask = sj.attention_head(model, "blocks/attention[1]", head)["blocks"]["attention"]
    for name, axes, at in (
        ("query", (1, 3), head),
        ("value", (1, 3), group),
        ("out", (2, 3), head),
    ):
        assert np.argwhere(mask[name]["kernel"].any(axes)).tolist() == [[1, at]]


@pytest.mark.filterwarnings("ignore:The top quarter")
def test_degree_between_embeddings(tmp_path):
    model = sj.lm.load(tiny.write(tmp_path, "llama"))
    tokens = np.where(np.arange(9) < [[9], [6]], tiny.TOKENS, -1)
    settings = {"nodes": "chebyshev", "num_nodes": 24, "max_degree": 7, "embed_fn": sj.lm.embed}
    found = sj.effective_degree(KEY, sj.lm.next_logits, model, tokens, num_paths=2, **settings)

    @jax.jit
    def logits(a):
        ends = sj.lm.embed(model, tokens)
        return sj.lm.next_logits(model, [jnp.tensordot(jnp.c_[a, 1 - a], x, 1) for x in ends])

    x = np.polynomial.chebyshev.chebpts1(24)
    sizes = np.abs(np.polynomial.chebyshev.chebfit(x, logits((x + 1) / 2), 7))
    assert found.ed == pytest.approx(np.arange(8) @ sizes.mean(1), rel=1e-3)


def test_a_full_disk_and_a_gated_model_are_named(monkeypatch):
    gated = errors.GatedRepoError("401", response=mock.MagicMock())
    for error, message in (
        (OSError(errno.ENOSPC, "No space"), "stored.*No space"),
        (gated, "gated"),
    ):
        monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error))
        with pytest.raises(OSError, match=message) as raised:
            sj.lm.load("lab/model")
        assert not isinstance(raised.value, ConnectionError)


def test_longrope_ends_at_its_original_length(tmp_path):
    model = sj.lm.load(tiny.write(tmp_path, "phi3-longrope"))
    with pytest.raises(ValueError, match="16"):
        sj.lm.token_losses(model, np.zeros((1, 18), int))


@pytest.mark.filterwarnings("ignore:This LLC is")
@pytest.mark.parametrize("layer", [0, 1])
def test_sparing_the_blocks_below_a_head_changes_no_chain(layer, tmp_path):
    model = sj.lm.load(tiny.write(tmp_path, "gemma3"))  # whose two layers differ in their window
    options = {"mask": sj.attention_head(model, f"blocks/attention[{layer}]", 1), "nbeta": 100.0}
    options |= {"sampler": sj.samplers.sgld(1e-3), "baseline": "start", "num_steps": 8}
    spared, whole = (
        sj.estimate_llc(KEY, fn, model, tiny.TOKENS, localization=sj.relative(10), **options).trace
        for fn in (sj.lm.loss, every_block)
    )
    assert np.abs(whole).max() > 0.01
    np.testing.assert_allclose(spared, whole, atol=1e-3)


def every_block(model, tokens):
    return sj.lm.loss(model, tokens)
