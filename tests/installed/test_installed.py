"""The installed command, against transformers and PEFT. run.sh sets up the environment."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import torch
import transformers
from peft import PeftModel, PrefixTuningConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKOUT = Path(__file__).resolve().parents[2]
VERDICTS = [["awful", "boring"], ["great", "lovely"]]
FILLERS = ["the", "movie", "story", "was", "quite", "very", "good", "bad", "is", "this", "?"]
TEXTS = ["the movie was great", "awful", "quite " * 40 + "boring café"]
SMALL = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 3, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": 0, "bos_token_id": 0}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
TINY = {
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "initializer_range": 0.2, "eos_token_id": 0, "bos_token_id": 0},
    "llama": SMALL | {"rope_parameters": LLAMA_3, "head_dim": 12, "attention_bias": True, "mlp_bias": True},
    "qwen2": SMALL | {"tie_word_embeddings": True},
    "qwen3": SMALL | {"head_dim": 16},
}


def prefixlab(*arguments, stdin=None):
    done = subprocess.run(["prefixlab", *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFIXLAB_CACHE", "cache")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    draw = random.Random(1)
    rows = [(" ".join([*draw.sample(FILLERS, 3), draw.choice(VERDICTS[row % 2])]), row % 2) for row in range(40)]
    Path("rows.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))


def tiny_model(family):
    """Random in every tensor, in half precision, and in several files."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), special_tokens=["<s>"])
    tokenizer.train_from_iterator([" " + " ".join(FILLERS + VERDICTS[0] + VERDICTS[1])], trainer)
    if family == "llama":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<s>").save_pretrained(family)
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, vocab_size=tokenizer.get_vocab_size(), **TINY[family])
    model = AutoModelForCausalLM.from_config(config)
    for tensor in model.parameters():
        tensor.data += 0.2 * torch.randn_like(tensor) * (tensor.ndim == 1)
    model.to(torch.float16 if family == "qwen2" else torch.bfloat16).save_pretrained(family, max_shard_size="30KB")
    assert Path(family, "model.safetensors.index.json").exists()
    return family


def run_sweep(model, prefix, labels=("bad", "good"), precision="f32"):
    task = f"train = 'rows.csv'\ntemplate = '{{text}} is this ?'\nlabels = {json.dumps(labels)}"
    Path("s.toml").write_text(f"model = '{model}'\nprecision = '{precision}'\n[tasks.toy]\n{task}\n{prefix}")
    prefixlab("run", "s.toml", "--threads", 1)


def assert_same_logits(expected, tolerance=2e-4):
    lines = prefixlab("predict", "--threads", 1, stdin="\n".join(TEXTS)).splitlines()
    found = torch.tensor([list(json.loads(line)["probabilities"].values()) for line in lines]).log()
    expected = torch.stack([expected(text) for text in TEXTS]).log_softmax(-1)
    assert expected.diff().std(0).min() > 10 * tolerance, "the texts must differ by more than the tolerance"
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def from_the_docs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (CHECKOUT / "docs/models.md").read_text(), re.DOTALL)[1], names)
    return names["load"]("adapter")


def test_the_worker_uses_the_torch_beside_it():
    assert re.search(rf"libtorch 2\.11\.0 in {re.escape(sys.prefix)}/", prefixlab("doctor"))
    (worker,) = Path(sys.prefix).rglob("prefixlab-worker")
    assert b".tools/libtorch/torch/lib" not in worker.read_bytes()


@pytest.mark.parametrize("family", [*TINY, "HuggingFaceTB/SmolLM2-135M"])
def test_an_exported_prefix_gives_the_same_logits_in_peft(family):
    run_sweep(tiny_model(family) if family in TINY else family, "[prefixes.standard]\nmax_steps = 3\nbatch = 4")
    prefixlab("export", "--out", "adapter")
    logits = from_the_docs()
    assert_same_logits(lambda text: logits(text=text))


@pytest.mark.parametrize("family", TINY)
@pytest.mark.parametrize("labels", [("bad", "good"), ("very bad", "very good movie", "very", "story")])
def test_a_prefix_trained_in_peft_gives_the_same_logits_here(family, labels):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model(family))
    base = AutoModelForCausalLM.from_pretrained(family, dtype=torch.float32)
    settings = {"num_virtual_tokens": 5, "prefix_projection": True, "encoder_hidden_size": 8}
    model = get_peft_model(base, PrefixTuningConfig(task_type="CAUSAL_LM", **settings))
    batch = tokenizer(" the movie is this ? good", return_tensors="pt")
    model(**batch, labels=batch.input_ids).loss.backward()
    torch.optim.Adam([it for it in model.parameters() if it.requires_grad], 0.1).step()
    model.save_pretrained("trained")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(family, dtype=torch.float32), "trained")
    run_sweep(family, "[prefixes.file]\npath = 'trained'", labels)

    @torch.no_grad()
    def log_probability(text, label):
        # A label that starts another also ends the text.
        own = tokenizer(" " + label, add_special_tokens=False).input_ids + [0] * (label == "very")
        ids = torch.tensor([tokenizer(f" {text} is this ?").input_ids + own])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, -len(own) - 1 : -1]
        return logits.log_softmax(-1)[range(len(own)), own].sum()

    assert_same_logits(lambda text: torch.stack([log_probability(text, label) for label in labels]))


def test_the_schema_takes_good_sweeps_and_refuses_bad_ones():
    tomllib = pytest.importorskip("tomllib")
    schema = json.loads(prefixlab("schema"))
    jsonschema.Draft7Validator.check_schema(schema)
    prefixlab("init", "--data", "rows.csv")
    head = "model = ['a', 'b']\n[tasks.sst2]\nrows = { test = [8, 16] }\n[prefixes.standard]\n"
    good = [path.read_text() for path in [Path("sweep.toml"), *CHECKOUT.glob("examples/*.toml")]]
    good += [head + "lr = [0.1, 1]\nonly = { seed = 1 }", head + "[attacks.uat]\nmethod = 'typos'\nrate = 0.5"]
    for text in good:
        jsonschema.validate(tomllib.loads(text), schema)
    bad = ["epocs = 1", "lr = -1", "radius = 1", "[attacks.mine]", "[attacks.uat]\nmethod = 'typos'\nbeam = 1"]
    for lines in bad:
        assert not jsonschema.Draft7Validator(schema).is_valid(tomllib.loads(head + lines)), lines
