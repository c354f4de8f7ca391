"""An enabled model against the stock one: small, random, and with YaRN."""

import copy
import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

from benchmarks.random_model import VOCABULARY, YARN, random_model  # noqa: E402
from mixed_mla.integrations.transformers import attention, enable  # noqa: E402

# float32 models, so that these are the errors of our cache and Q alone.
BOUNDS = {"bf16": 0.01, "fp8": 0.05, "fp8_ds_mla": 0.05, "mxfp4": 0.25}
FEW_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHER_MODELS = {
    "deepseek_v2": {"q_lora_rank": None},
    "glm4_moe_lite": FEW_EXPERTS,
    "minicpm3": {"rope_parameters": None},
    "mistral4": {
        "max_position_embeddings": 640,
        "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16},
    },
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@functools.cache
def stock_model(model_type="deepseek_v3"):
    return random_model(model_type, heads=4, q_gain=2, **OTHER_MODELS.get(model_type, {}))


def enabled(stock, kv_format="bf16"):
    model = copy.deepcopy(stock)
    enable(model, kv_format)
    return model


def prompts(*lengths, device="cpu"):
    """Left-padded."""
    ids = torch.randint(1, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def distance(logits, expected):
    return float((logits.float() - expected.float()).norm() / expected.float().norm())


def positions(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)


def generated(model, inputs, tokens, **options):
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, max_new_tokens=tokens, **options)


def generation_error(model, stock, inputs, tokens=6, **options):
    """The worst sequence's, over the decode steps, with the stock model fed the same tokens."""
    result = generated(model, inputs, tokens, **options)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, tokens), value=1)
    expected = stock(result.sequences, attention_mask=mask, position_ids=positions(mask)).logits[:, -tokens:-1]
    return max(map(distance, torch.stack(result.logits[1:], 1), expected))


@pytest.mark.parametrize("kv_format", BOUNDS)
def test_generate_decodes_a_left_padded_batch_through_us(kv_format, monkeypatch):
    caches, decode_paged = [], attention.decode_paged

    def spy(q, kv_pages, *args, **options):
        caches.append(kv_pages.shape[-1] * kv_pages.itemsize)
        return decode_paged(q, kv_pages, *args, **options)

    monkeypatch.setattr(attention, "decode_paged", spy)
    assert generation_error(enabled(stock_model(), kv_format), stock_model(), prompts(62, 1, 30)) < BOUNDS[kv_format]
    assert caches == [{"bf16": 1152, "fp8": 576, "fp8_ds_mla": 656, "mxfp4": 288}[kv_format]] * 2 * 5


def test_the_comparison_would_notice_a_scale_without_yarn():
    model = enabled(stock_model())
    for layer in model.model.layers:
        assert layer.self_attn.scaling == pytest.approx(0.1352, abs=1e-4)
        layer.self_attn.scaling = 192**-0.5
    assert generation_error(model, stock_model(), prompts(30)) > 0.1


@pytest.mark.parametrize("model_type", OTHER_MODELS)
def test_other_models(model_type):
    stock = stock_model(model_type)
    assert generation_error(enabled(stock), stock, prompts(20, 3)) < BOUNDS["bf16"]


@pytest.mark.parametrize("kv_format", ["bf16", "fp8", "mxfp4"])
def test_later_turns_with_padding_anywhere_grow_the_cache(kv_format):
    model, cache = enabled(stock_model(), kv_format), transformers.DynamicCache()
    ids, mask = prompts(140, 137, 140).values()
    mask[0, 10:14] = mask[1, 60:135] = mask[2, :10] = 0
    logits = [
        model(ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions(mask)[:, a:b], past_key_values=cache)[0]
        for a, b in ((0, 10), (10, 100), (100, 135), (135, 139), (139, 140))
    ]
    expected = stock_model()(ids, attention_mask=mask, position_ids=positions(mask)).logits
    assert distance(torch.cat(logits, 1)[mask.bool()], expected[mask.bool()]) < BOUNDS[kv_format]


@pytest.mark.parametrize("kv_format", ["fp8", "mxfp4"])
def test_sequences_can_be_repeated_and_reordered(kv_format):
    model, (ids, mask) = enabled(stock_model(), kv_format), prompts(70, 9).values()
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    expected = model(ids[:, -1:], attention_mask=mask, past_key_values=copy.deepcopy(cache)).logits
    cache.batch_repeat_interleave(2)
    cache.reorder_cache(torch.tensor([2, 1, 3]))
    logits = model(ids[[1, 0, 1], -1:], attention_mask=mask[[1, 0, 1]], past_key_values=cache).logits
    assert distance(logits, expected[[1, 0, 1]]) < 0.002


def test_beam_search_finds_the_stock_models_beams():
    options = {"num_beams": 3, "output_scores": True}
    ours, stock = (generated(each, prompts(12, 5), 5, **options) for each in (enabled(stock_model()), stock_model()))
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.sequences_scores, stock.sequences_scores, atol=0.01, rtol=0)


def test_speculative_decoding_takes_rejected_tokens_back():
    inputs = prompts(VOCABULARY)  # most tokens then occur in the prompt, which gives a draft
    assert generation_error(enabled(stock_model()), stock_model(), inputs, prompt_lookup_num_tokens=3) < BOUNDS["bf16"]


def test_an_fp8_cache_is_scaled_to_the_models_values():
    stock = copy.deepcopy(stock_model())
    for layer in stock.model.layers:  # the same function, from a cache whose values a scale of 1 would flush to zero
        module = layer.self_attn
        module.kv_a_layernorm.weight /= 4096
        module.kv_b_proj.weight *= 4096
        module.kv_a_proj_with_mqa.weight[512:] /= 4096
        module.q_b_proj.weight.view(4, 192, -1)[:, 128:] *= 4096
    assert generation_error(enabled(stock, "fp8"), stock, prompts(20)) < BOUNDS["fp8"]


def test_weights_that_change_or_are_wrapped_are_followed():
    stock = copy.deepcopy(stock_model())
    model = enabled(stock)
    generated(model, prompts(5), 2)
    for each in (stock, model):
        module = each.model.layers[0].self_attn
        module.kv_b_proj.weight.neg_()
        module.kv_b_proj = torch.nn.Sequential(module.kv_b_proj, torch.nn.Identity())
    assert generation_error(model, stock, prompts(20)) < BOUNDS["bf16"]


def test_without_a_past_it_is_the_stock_model_with_its_gradients():
    stock, inputs = copy.deepcopy(stock_model()), prompts(9, 4)
    model = enabled(stock).train()
    assert torch.equal(model(**inputs, use_cache=False).logits, stock(**inputs).logits)
    with torch.enable_grad():
        for each in (stock, model):
            result = each(**inputs)
            result.logits[:, -1].sum().backward()
        assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True))
        with pytest.raises(RuntimeError, match="no backward pass"):
            model(inputs["input_ids"][:, -1:], past_key_values=result.past_key_values)


def test_enabling_can_be_repeated_and_undone_and_spares_other_models():
    model, inputs = enabled(stock_model()), prompts(9, 4)
    enable(model, "fp8")
    cache = generated(copy.deepcopy(model), inputs, 2).past_key_values
    assert cache.layers[0].kv_pages.dtype is torch.float8_e4m3fn
    sibling = type(model)(model.config).eval()
    sibling.load_state_dict(model.state_dict())
    assert generation_error(sibling, stock_model(), inputs) < 1e-5
    model.set_attn_implementation("sdpa")
    assert generation_error(model, stock_model(), inputs) < 1e-5
    with pytest.raises(ValueError, match="this cache is paged"):
        model(inputs["input_ids"], past_key_values=cache)


def test_refusals_leave_the_model_and_cache_usable():
    model, (ids, mask) = enabled(stock_model()), prompts(9, 4).values()
    with pytest.raises(ValueError, match="kv_format must be one of"):
        enable(model, "int4")
    with pytest.raises(ValueError, match="widths must be one of"):
        enable(random_model(layers=1, heads=1, kv_lora_rank=128))
    with pytest.raises(TypeError, match="model must be a transformers model of a type in"):
        enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="empty DynamicCache.* got a DynamicCache of 9 tokens"):
        model(ids, past_key_values=stock_model()(ids).past_key_values)
    with pytest.raises(ValueError, match="empty DynamicCache.* got a StaticCache"):
        generated(model, prompts(9, 4), 2, cache_implementation="static")
    cache = model(ids[:, :-1], attention_mask=mask[:, :-1]).past_key_values
    for wrong, message in ((None, "must begin with"), (mask[:, 1:], r"\(2, 9\)"), (mask[:, None, None], "each query")):
        with pytest.raises(ValueError, match=f"attention_mask .*{message}"):
            model(ids[:, -1:], attention_mask=wrong, past_key_values=cache)
    logits = model(ids[:, -1:], attention_mask=mask, past_key_values=cache).logits
    assert distance(logits, stock_model()(ids, attention_mask=mask).logits[:, -1:]) < BOUNDS["bf16"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bf16_model_on_a_bf16_cache_is_within_one_percent(device):
    """On the flatter softmax: with a sharp one, the stock model is itself more than 1% from its float32 answer."""
    stock = random_model(heads=4).to(device, torch.bfloat16)
    error = generation_error(enabled(stock), stock, prompts(125, 1, 60, device=device), tokens=8)
    print(f"logits are {error:.2%} from the stock model's")
    assert error < 0.01
