import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bitmtp import BitMTPError, Engine
from bitmtp.engine.batch import RunningBatch
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.output import Transcript
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.transformer import Transformer
from bitmtp.kernels.operands import Rows
from tests.checkpoints import TERNARY_FORMS, VOCABULARY, bonsai
from tests.engine import paper
from tests.helpers import DEVICE, DEVICES, ON_GPU, ROOT, edit_json, needs_gpu, questions, relative_error

WITHOUT_A_DRAFTER = [name for name in MODES if name != "tree"]
LOSSLESS = ["spec", "fused", "lookup", Mode(name="fused", lookahead=3), Mode(name="fused", lookahead=None, rows=64)]


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, run):
    return Engine.from_pretrained(run / "model", request.param)


@pytest.mark.parametrize("device", DEVICES)
def test_smollm2_gives_the_greedy_tokens_of_transformers(smollm2, device):
    engine = Engine.from_pretrained(smollm2, device, dtype="float32")
    oracle = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    for question in ("What is the capital of France?", "Write a Python function that reverses a list."):
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        expected = oracle.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs.input_ids.shape[1] :]
        out = engine.generate(messages, max_new_tokens=48)
        assert out.token_ids + [tokenizer.eos_token_id] * (out.finish_reason == "stop") == expected.tolist()
        assert out.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_lossless_modes_give_the_tokens_of_ar(engine):
    rng = random.Random(0)
    nonsense = [rng.choices(range(3, 400), k=length) for length in (1, 62, 300, 1010, 5)]  # the cache grows midway
    for prompt in questions(12) + nonsense:
        plain = engine.generate(prompt, "ar", 60)
        assert plain.passes == plain.decoded
        for mode in LOSSLESS:
            out = engine.generate(prompt, mode, 60)
            assert (out.token_ids, out.text, out.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
    assert engine.generate(questions(1)[0]).passes < engine.generate(questions(1)[0], "ar").passes / 1.5


def test_triton_kernels_decode_losslessly(run, tensor_core_sums):
    engine = Engine.from_pretrained(run, DEVICE, kernels="triton", dtype="float32")
    prompt = questions(1)[0]
    plain, drafted = (engine.generate(prompt, mode, 60 if ON_GPU else 10) for mode in ("ar", "spec"))
    assert drafted.token_ids == plain.token_ids
    assert drafted.passes < plain.passes
    assert plain.token_ids[:4] == Engine.from_pretrained(run, "cpu").generate(prompt, "ar", 4).token_ids


@needs_gpu
def test_a_new_length_or_number_of_prompts_compiles_nothing(run, monkeypatch):
    import triton

    engine, compiled = Engine.from_pretrained(run), []
    engine.generate([5, 6])
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for length, number in [(1, 1), (17, 7), (129, 11), (257, 100), (512, 300), (513, 2), (1000, 3)]:
        assert engine.generate_many([[5 + index] * length for index in range(number)], max_new_tokens=9)[0].decoded
    assert compiled == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["authors-d4", "llama-groups-of-64", "bitnet-multiplies"])
def test_a_rows_logits_have_the_same_bits_at_every_width(tmp_path, form, device):
    TERNARY_FORMS[form](tmp_path)
    engine = Engine.from_pretrained(tmp_path, device)
    ids = random.Random(0).choices(range(VOCABULARY), k=110)
    model, tokens = engine.transformer, torch.tensor(ids, device=device)
    cache, pages = model.new_cache(2), torch.tensor([[1, 0]], dtype=torch.int32, device=device)

    def forward(slots, prefill=False):
        return model.forward(Rows(tokens[slots], slots, slots, slots, pages), cache, prefill)

    def logits(width):
        forward(torch.arange(49, device=device)[None], prefill=True)
        passes = []
        for slots in torch.arange(49, 109, device=device).view(-1, 1, width):
            passes.append(model.logits(model.head_input(forward(slots.clone()))))
        return torch.cat(passes)

    plain = logits(1)
    assert relative_error(plain, engine.logits(ids)[49:109]) < 0.1
    assert all(torch.equal(logits(width), plain) for width in (4, 15, 30, 60))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["conf", "hybrid", "spec"])
def test_modes_equal_the_papers_rules_on_transformers(run, name, device):
    engine = Engine.from_pretrained(run, device, dtype="float32", int8_activations=False)
    oracle = AutoModelForCausalLM.from_pretrained(run / "model")

    def predict(tokens):
        confidence, token = oracle(torch.tensor([tokens])).logits[0].softmax(-1).max(-1)
        return list(zip(token.tolist(), confidence.tolist(), strict=True))

    for prompt in questions(6):
        out, mask = engine.generate(prompt, name, 20), engine.model.drafting.mask_token_id
        tokens, passes = paper.decode(predict, engine.encode(prompt), name, 8, mask, out.decoded, min_run=6)
        assert (out.token_ids, out.passes) == (tokens[: len(out.token_ids)], passes)


@pytest.mark.parametrize("mode", ["ar", "spec", "fused"])
def test_cap_and_stop_strings_cut_at_every_offset(engine, mode):
    prompt = questions(1)[0]
    whole = engine.generate(prompt, "ar", 80)
    assert whole.finish_reason == "stop"
    for cap in range(min(len(whole.token_ids), 20)):
        capped = engine.generate(prompt, mode, cap)
        assert (capped.token_ids, capped.finish_reason) == (whole.token_ids[:cap], "length")
        stop = whole.text[3 * cap : 3 * cap + 6]
        stream = engine.stream(prompt, mode, 80, stop=["never", stop])
        assert "".join(stream) == stream.generation.text == whole.text[: whole.text.index(stop)]
        assert stream.generation.finish_reason == "stop"


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompt_of_several_chunks_has_the_logits_of_transformers(run, device):
    engine = Engine.from_pretrained(run, device, dtype="float32", int8_activations=False)
    ids = random.Random(0).choices(range(3, 400), k=1100)
    expected = AutoModelForCausalLM.from_pretrained(run / "model")(torch.tensor([ids])).logits[0]
    assert relative_error(engine.logits(ids), expected) < 1e-4


def test_likelihoods_are_read_from_the_logits(engine):
    ids = random.Random(0).choices(range(3, 400), k=600)
    scores = engine.logits(ids).log_softmax(-1)  # on a CPU, over two chunks of prefill
    best, other = scores[-1].topk(2).indices.tolist()
    pairs = [(ids[:251], ids[251:]), (ids, [best]), (ids[:5], []), (ids, [other]), (ids[:1], ids[1:3])]
    expected = [float(scores[range(250, 599), ids[251:]].sum()), float(scores[-1, best]), 0, float(scores[-1, other])]
    values, greedy = zip(*engine.likelihoods(pairs), strict=True)
    assert values == pytest.approx([*expected, float(scores[[0, 1], ids[1:3]].sum())], rel=1e-4)
    assert greedy[:4] == (False, True, True, False)
    assert [engine.likelihoods([pair])[0][0] for pair in pairs] == list(values)


def test_generation_ends_at_the_context_limit(tmp_path):
    TERNARY_FORMS["authors-d4"](tmp_path)
    engine = Engine.from_pretrained(tmp_path)
    for mode in WITHOUT_A_DRAFTER:
        out = engine.generate([7] * 509, mode, 100)
        assert (len(out.token_ids), out.finish_reason) == (3, "length")
    with pytest.raises(BitMTPError, match="512 tokens, too many for the model's context of 512"):
        engine.generate([7] * 512)


def test_every_eos_id_stops(tmp_path):
    bonsai(tmp_path)
    tokens = Engine.from_pretrained(tmp_path).generate([5, 6], max_new_tokens=6).token_ids
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, tokens[-1]])
    out = Engine.from_pretrained(tmp_path).generate([5, 6], max_new_tokens=6)
    assert (out.token_ids, out.finish_reason) == (tokens[: tokens.index(tokens[-1])], "stop")


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "word " * 10_000}, "50000 characters"),
        ({"prompt": [1, 9999]}, "token id 9999"),
        ({"prompt": ["a"]}, "a prompt is text"),
        ({"prompt": [{"content": "a"}]}, "role"),
        ({"prompt": "a", "decode": "beam"}, "decode must be one of"),
        ({"prompt": "a", "decode": "spec"}, "not trained to make them"),
        ({"prompt": "a", "decode": "tree"}, "has no drafter: use decode=lookup, or train a drafter"),
        ({"prompt": "a", "stop": [""]}, "stop string"),
        ({"prompt": "a", "max_new_tokens": -1}, "max_new_tokens"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "temperature": 1, "top_p": 0}, "top_p"),
        ({"prompt": "a", "temperature": 1, "top_k": 0}, "top_k"),
        ({"prompt": "a", "temperature": 1, "seed": -1}, "seed"),
        ({"prompt": 5}, "a prompt is text"),
    ],
)
def test_bad_requests_name_their_fault(tmp_path, request_, message):
    bonsai(tmp_path)
    with pytest.raises(BitMTPError, match=message):
        Engine.from_pretrained(tmp_path, "cpu").generate(**request_)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"seed": [1]}, "as many as"),
        ({"batch_size": 600, "decode": "spec"}, "4800 rows"),
    ],
)
def test_bad_batches_name_their_fault(engine, options, message):
    with pytest.raises(BitMTPError, match=message):
        engine.generate_many([[5]] * 600, **options)


def test_streams_run_at_once_and_an_abandoned_one_frees_its_pages(engine):
    prompts = questions(3)
    streams = [iter(engine.stream(prompt, mode)) for prompt, mode in zip(prompts, ("ar", "ar", "fused"), strict=True)]
    texts = [next(stream) for stream in streams]
    assert len(engine.scheduler.admitted) > 1
    streams.pop().close()
    assert [text + "".join(stream) for text, stream in zip(texts, streams, strict=False)] == [
        engine.generate(prompt).text for prompt in prompts[:2]
    ]
    assert not engine.scheduler.admitted and engine.scheduler.cache.pool.in_use == 0


def test_every_way_to_generate_takes_tools_and_thinking(run):
    engine, messages = Engine.from_pretrained(run, thinking=True), questions(1)[0]
    tokenizer = engine.chat.tokenizer
    tokenizer.chat_template = "{{ 'Think. ' if enable_thinking else 'Answer. ' }}" + tokenizer.chat_template
    options = {"tools": [{"name": "add", "parameters": {}}], "thinking": False}
    ids = engine.encode(messages, **options)
    assert engine.chat.decode(ids).startswith("Answer. ") and '"name": "add"' in engine.chat.decode(ids)
    assert engine.chat.decode(engine.encode(messages)).startswith("Think. ")
    expected = engine.generate(ids, max_new_tokens=20).text
    assert expected != engine.generate(messages, max_new_tokens=20).text
    assert engine.generate(messages, max_new_tokens=20, **options).text == expected
    assert engine.generate_many([messages], max_new_tokens=20, **options)[0].text == expected
    assert "".join(engine.stream(messages, max_new_tokens=20, **options)) == expected


def test_callers_may_differ_in_inference_mode(run):
    with torch.inference_mode():
        engine = Engine.from_pretrained(run)
        first = engine.generate([5, 6], max_new_tokens=3)
    assert engine.generate([5, 6], max_new_tokens=3).token_ids == first.token_ids


def test_an_engine_outlives_its_folder(run, tmp_path):
    engine = Engine.from_pretrained(shutil.copytree(run / "model", tmp_path / "model"))
    for file in (tmp_path / "model").iterdir():
        file.write_bytes(bytes(file.stat().st_size))
    assert engine.generate(questions(1)[0]).text == Engine.from_pretrained(run).generate(questions(1)[0]).text


def test_threads_share_the_engine(engine):
    prompts = questions(4)
    with ThreadPoolExecutor(4) as pool:
        batch = pool.submit(engine.generate_many, prompts)
        texts = [out.text for out in pool.map(engine.generate, prompts)]
    assert texts == [out.text for out in batch.result()]
    assert texts == [engine.generate(prompt).text for prompt in prompts]


@pytest.mark.parametrize(
    ("owner", "method"), [(Transcript, "extend"), (RunningBatch, "remove"), (Transformer, "logits")]
)
@pytest.mark.parametrize("call", [1, 2, 4])  # on a GPU, the second call of `logits` falls inside a graph capture
def test_an_interrupt_leaves_the_engine_usable(engine, run, monkeypatch, owner, method, call):
    prompts, fresh = questions(4), Engine.from_pretrained(run, engine.device)
    real, calls = getattr(owner, method), count(1)

    def interrupted(*arguments, **options):
        if next(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        fresh.generate_many(prompts[::-1], batch_size=2)
    assert [out.text for out in fresh.generate_many(prompts, batch_size=2)] == [
        engine.generate(p).text for p in prompts
    ]


@pytest.mark.parametrize("mode", WITHOUT_A_DRAFTER)
def test_a_batch_gives_each_prompt_what_it_gets_alone(engine, mode):
    prompts = [*questions(7), [9] * 300, [5]]
    alone = [engine.generate(prompt, mode, 40, stop="=") for prompt in prompts]
    for size in (3, 32):
        batched = engine.generate_many(prompts, mode, 40, stop="=", batch_size=size)
        assert [(out.token_ids, out.text) for out in batched] == [(out.token_ids, out.text) for out in alone]
    assert engine.generate_many([], mode) == []


@pytest.mark.parametrize("switch", Runtime.model_fields)
def test_each_part_of_the_runtime_can_be_turned_off(run, switch):
    engine = Engine.from_pretrained(run, runtime=Runtime(**{switch: False}))
    plain, drafted = (engine.generate(questions(1)[0], mode) for mode in ("ar", "fused"))
    assert drafted.token_ids == plain.token_ids and drafted.passes < plain.passes


@pytest.mark.parametrize("option", ["weights", "kernels", "dtype", "cache_gb"])
def test_a_misspelt_option_is_refused(run, option):
    with pytest.raises(BitMTPError, match=f"{option} must be"):
        Engine.from_pretrained(run, **{option: "flaot"})


def test_the_engine_runs_our_folders_without_the_training_stack(run):
    heavy = "{'lightning', 'hydra', 'datasets', 'lm_eval', 'evalplus', 'wandb', 'fastapi', 'transformers.models.qwen3'}"
    code = (
        f"import sys, bitmtp; bitmtp.Engine.from_pretrained('{run}').encode('a'); assert not {heavy} & {{*sys.modules}}"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_huge_prompt_is_refused_on_its_beginning_and_one_of_long_tokens_is_not(run, monkeypatch):
    engine, lengths = Engine.from_pretrained(run), []
    encode, context = engine.chat.encode, engine.model.architecture.context
    monkeypatch.setattr(engine.chat, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(BitMTPError, match="5000000 characters"):
        engine.encode("word " * 1_000_000)
    assert lengths == [6 * context]
    assert engine.encode("<|im_start|>" * (context - 1)) == encode("<|im_start|>") * (context - 1)
