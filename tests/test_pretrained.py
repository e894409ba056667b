"""Hugging Face models: their heads and padding, saving and loading, and the task that shrinks them."""

import json
import math
from pathlib import Path

import hub
import pandas as pd
import pytest
import torch
from models import same_state

from regrow.data import text
from regrow.errors import InputError, SettingWarning
from regrow.jobs import load_network
from regrow.merging import Grouped, LeastSquares, WeightNorm, merge_units
from regrow.models import export, load

ATTENTION = {
    "Llama": "*.self_attn",
    "GPT-2": "*.attn",
    "OPT": "*.self_attn",
    "BERT": "*.attention",
    "DistilBERT": "*.attention",
    "ViT": "*.attention",
}
TEXT = "task=pretrained task.model=language-model task.calibration_file=valid.txt task.test_file=test.txt "
TEXT += "steps=16 task.test_size=4 task.length=16"
LABELLED = "task=pretrained task.model=classifier task.calibration_file=valid.tsv task.test_file=test.tsv"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    hub.save_all(folder := tmp_path_factory.mktemp("hub"))
    return folder


@pytest.fixture
def beside_files(saved, monkeypatch):
    monkeypatch.chdir(saved)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("name", hub.NAMES)
def test_equal_widths_load_without_this_package(name, tmp_path):
    model, batches = hub.build(name), hub.batches(name)
    merged = merge_units(model, batches, LeastSquares(share=0.5))
    assert [2 * each.after for each in merged] == [64 if name == "GPT-2" else 32] * (4 if name == "T5" else 3)
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(**batches[0]).logits, model(**batches[0]).logits)


@pytest.mark.parametrize("name", ATTENTION)
def test_unequal_widths_load_learn_and_export(name, tmp_path):
    model, batches = hub.build(name), hub.batches(name)
    heads = merge_units(model, batches, LeastSquares(widths=[1, 2, 1]), ATTENTION[name])
    merge_units(model, batches, LeastSquares(widths=[5, 20, 11]))
    assert [each.after for each in heads] == [1, 2, 1]
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    loaded, expected = load(tmp_path), model(**batches[0]).logits
    assert type(loaded) is type(model)
    assert size(loaded) == size(model)
    assert torch.equal(loaded(**batches[0]).logits, expected)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    if name in ("GPT-2", "DistilBERT"):
        inputs = batches[0] | ({"use_cache": False} if name == "GPT-2" else {})
        torch.testing.assert_close(torch.export.export(loaded, (), inputs).module()(**inputs).logits, expected)
    optimizer = torch.optim.SGD(loaded.parameters(), 0.01)
    loaded(**batches[0]).logits.square().mean().backward()
    optimizer.step()
    assert loaded(**batches[0]).logits.square().mean() < expected.square().mean()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["Llama", "GPT-2", "BERT"])
def test_the_head_that_nothing_reads_goes_and_nothing_changes(name, implementation):
    model, batches = hub.build(name), hub.batches(name, 2)
    model.set_attn_implementation(implementation)
    for key, weight in model.named_parameters():
        if key.endswith(("o_proj.weight", "attn.c_proj.weight", "attention.output.dense.weight")):
            (weight.data if name == "GPT-2" else weight.data.T)[:8] = 0
    expected, before = model(**batches[0]).logits, size(model)
    merge_units(model, batches, LeastSquares(share=0.5), ATTENTION[name])
    assert size(model) < before
    torch.testing.assert_close(model(**batches[0]).logits, expected, rtol=0, atol=1e-4)


def test_heads_that_a_config_counts_at_each_call_are_refused_by_name():
    with pytest.raises(InputError, match=r"0\.self_attn\.qkv_proj cannot be merged: without some of them"):
        merge_units(hub.build("Phi-3"), hub.batches("Phi-3"), LeastSquares(share=0.5), "*.self_attn")


def test_equal_counts_of_heads_are_stated_where_a_config_can_and_the_model_generates(tmp_path):
    model, batches = hub.build("Llama"), hub.batches("Llama")
    merge_units(model, batches, LeastSquares(share=0.5), ["*.self_attn", "*.mlp"])
    model.save_pretrained(tmp_path)
    loaded, prompt = type(model).from_pretrained(tmp_path), batches[0]["input_ids"][:1]
    assert (loaded.config.num_attention_heads, loaded.config.num_key_value_heads) == (2, 1)
    assert torch.equal(loaded.generate(prompt, max_length=14), model.generate(prompt, max_length=14, use_cache=False))


def test_an_export_and_a_loaded_state_dict_restate_the_widths(tmp_path):
    model = hub.build("Llama")
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, :8] = 0
    small = export(model, hub.batches("Llama")[0]["input_ids"])
    torch.save(small.state_dict(), tmp_path / "small.pt")
    sizes = [each.config.intermediate_size for each in (model, small, load(tmp_path / "small.pt", hub.build("Llama")))]
    assert sizes == [32, 24, 24]


@pytest.mark.parametrize("widths", [[8, 8, 8], [8, 9, 10]])
def test_a_model_loads_after_its_backbone_has_shrunk(widths, tmp_path):
    model, batches = hub.build("BERT"), hub.batches("BERT")
    merge_units(model.bert, batches, LeastSquares(widths=widths))
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path) if 9 in widths else type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded(**batches[0]).logits, model(**batches[0]).logits)


def test_an_interrupted_merge_says_what_it_has_cut(tmp_path):
    def forward(model, batch):
        if [layer.mlp.up_proj.out_features for layer in model.model.layers] == [16, 32, 32]:
            raise KeyboardInterrupt
        return model(**batch)

    model, batches = hub.build("Llama"), hub.batches("Llama")
    with pytest.raises(KeyboardInterrupt, match=r"lost units of model\.layers\.0\.mlp\.gate_proj\. Load"):
        merge_units(model, batches, LeastSquares(share=0.5), forward=forward)
    model.save_pretrained(tmp_path)
    assert same_state(load(tmp_path), model)


def test_autocast_and_inference_mode_change_nothing_but_rounding():
    plain, other = hub.build("Llama"), hub.build("Llama")
    expected = merge_units(plain, hub.batches("Llama"), LeastSquares(share=0.5))
    with torch.inference_mode(), torch.autocast("cpu"):
        found = merge_units(other, hub.batches("Llama"), LeastSquares(share=0.5))
    assert [each.mmse for each in found] == pytest.approx([each.mmse for each in expected], rel=0.05)
    assert not any(parameter.is_inference() for parameter in other.parameters())


IDS = torch.arange(2, 20).view(2, 9)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ({"input_ids": IDS}, "a single batch"),
        (IDS, "a single batch"),
        ([{"input_ids": IDS.tolist()}], "return_tensors"),
        ([(IDS, torch.ones_like(IDS))], "seems to hold a mask"),
    ],
)
def test_batches_that_would_be_misread_are_refused(batches, message):
    with pytest.raises(InputError, match=message):
        merge_units(hub.build("BERT"), batches)


@pytest.mark.parametrize(
    ("settings", "layers", "message"),
    [
        ({"share": 0.2}, "*.self_attn", "has 2 units, so a share of 0.2 removes none"),
        ({"widths": [40, 8, 8]}, None, "a width of 40 removes none"),
        ({"share": 0.5}, None, "more inputs than the batches have records"),
    ],
)
def test_a_merge_that_falls_short_says_so(settings, layers, message):
    with pytest.warns(SettingWarning, match=message):
        merge_units(hub.build("Llama"), [IDS], LeastSquares(**settings), layers)


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no config\.json"):
        load(tmp_path)


@pytest.mark.parametrize("as_tuples", [False, True])
@pytest.mark.parametrize("name", ["Llama", "OPT", "DistilBERT"])
def test_padding_counts_for_nothing_in_any_part_of_the_work(name, as_tuples):
    plain, padded, batches = hub.build(name).double(), hub.build(name).double(), hub.batches(name)
    pad, merger = torch.nn.functional.pad, LeastSquares(share=0.05, of="parameters")
    longer = [(pad(b["input_ids"], (0, 4), value=7), pad(torch.ones(16, 9).long(), (0, 4))) for b in batches]
    merge_units(plain, batches, merger)
    if as_tuples:
        merge_units(padded, longer, merger, forward=lambda model, batch: model(*batch))
    else:
        merge_units(padded, [{"input_ids": ids, "attention_mask": mask} for ids, mask in longer], merger)
    torch.testing.assert_close(padded.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


def test_a_decoder_does_not_take_its_encoders_mask():
    masked, batches = hub.build("T5"), hub.batches("T5")
    mask = (torch.arange(9) < 5).long().expand(16, 9)
    short = [batch | {"input_ids": batch["input_ids"][:, :5]} for batch in batches]
    reports = merge_units(masked, [batch | {"attention_mask": mask} for batch in batches], WeightNorm(share=0.5))
    expected = merge_units(hub.build("T5"), short, WeightNorm(share=0.5))
    assert [each.mmse for each in reports] == pytest.approx([each.mmse for each in expected], rel=1e-4)


@pytest.mark.parametrize("merger", [Grouped(share=0.5), LeastSquares(share=0.5)], ids=type)
def test_half_precision_stays(merger):
    model = hub.build("Llama").bfloat16()
    merge_units(model, hub.batches("Llama"), merger)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.config.intermediate_size == 16


@pytest.mark.plots
def test_a_sweep_draws_quality_against_size(regrow, beside_files):
    printed = regrow(f"-m {TEXT} pruner=least_squares,weight_norm pruner.share=0.25,0.5")
    assert "pretrained-parameters.png" in printed
    rows = {(job.settings["pruner"], job.settings["pruner.share"]): job for job in regrow.jobs()}
    job, model = rows["least_squares", 0.5], hub.build("Llama")
    ids = torch.tensor(hub.tokenizer()(" ".join(Path("test.txt").read_text("utf-8").split())).input_ids)
    scored = torch.stack([ids[place * (len(ids) // 64 * 16) :][:16] for place in range(4)])
    merge_units(model, text.text_batches(Path("valid.txt"), hub.tokenizer(), 16, 16), LeastSquares(share=0.5))
    assert job.metrics.perplexity.item() == pytest.approx(math.exp(model(scored, labels=scored).loss.item()), 1e-4)
    assert job.metrics.parameters.item() == size(model) < rows["weight_norm", 0.25].metrics.parameters.item()
    assert load_network(job).config.intermediate_size == 16
    torch.testing.assert_close(load_network(job)(scored).logits, model(scored).logits)


def test_a_labelled_file_gives_the_accuracy_and_a_job_is_rebuilt_from_its_checkpoint(regrow, beside_files):
    line = f"{LABELLED} pruner.share=0.2 pruner.of=multiply_adds +callbacks.pruner.layers=[*.attention,*.intermediate]"
    job, table = regrow.result(line), pd.read_csv("test.tsv", sep="\t", quoting=3)
    model, rows = load_network(job), job.metrics
    guesses = [model(torch.tensor([hub.tokenizer()(row).input_ids])).logits.argmax().item() for row in table.sentence]
    assert rows.accuracy_pct.item() == pytest.approx(100 * (table.label == guesses).mean())
    job.metrics_path.unlink()
    assert regrow.result(line).metrics.equals(rows)
    assert same_state(load_network(job.folder), model)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TEXT} task.model=classifier", "no causal language model"),
        (f"{LABELLED} task.model=language-model", "is no classifier"),
        (f"{TEXT} task.model=./absent", "cannot be loaded"),
        (f"{TEXT} task.test_file=absent.txt", "Cannot read absent.txt"),
        (f"{TEXT} task.test_file=test.tsv", "both be running text"),
        (f"{TEXT} task.test_file=test.json", "name it .jsonl"),
        (f"{TEXT} steps=1000", "too few for 1000 sequences"),
        (f"{TEXT} task.length=100000", "at most 2048 tokens"),
        (f"{TEXT} pruner.share=0.9 pruner.of=parameters", "can give up a share of"),
        (f"{TEXT} pruner=bcap +pruner.sequential=false", "Unknown key"),
    ],
)
def test_what_the_task_cannot_do_is_refused(regrow, beside_files, line, message):
    assert message in regrow.refusal(line)


ROWS = [('w1 " café', "good"), ("w2", "bad"), ("w3, w4 w5", "good")]
TABLES = {
    "a.tsv": "sentence\tlabel\n" + "".join(f"{words}\t{int(label == 'good')}\n" for words, label in ROWS),
    "b.csv": pd.DataFrame(ROWS, columns=["text", "label"]).to_csv(index_label="id"),
    "c.jsonl": "".join(json.dumps({"text": words, "label": label}) + "\n" for words, label in ROWS),
}


def read_table(path, content, encoding="utf-8"):
    path.write_bytes(content.encode(encoding))
    return text.labelled_batches(path, hub.tokenizer(), None, 8, {"bad": 0, "good": 1})


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_same_batches_however_it_was_saved(name, tmp_path):
    [clean] = read_table(tmp_path / "clean.tsv", TABLES["a.tsv"])
    assert (clean["attention_mask"].sum(1).tolist(), clean["labels"].tolist()) == ([1, 3, 3], [0, 1, 1])
    [batch] = read_table(tmp_path / name, TABLES[name].replace("\n", "\r\n\r\n"), "utf-8-sig")
    torch.testing.assert_close(batch, clean)


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("sentence\tlabel\nw1\t2\n", "utf-8", "Row 1 .* has the label '2'"),
        ("sentence\tlabel\nw1\t1\nw2\n", "utf-8", "Row 2 "),
        ("sentence\tlabel\nw1\tw2\t1\n", "utf-8", "cannot be read as a table"),
        ("sentence\tlabel\n", "utf-8", "no rows"),
        ("a\tb\tlabel\nw1\tw2\t1\n", "utf-8", r"task\.columns"),
        ("sentence\nw1\n", "utf-8", "no column named label"),
        (TABLES["a.tsv"], "utf-16", "not UTF-8"),
    ],
)
def test_a_table_that_is_unclear_is_refused(content, encoding, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "rows.tsv", content, encoding)
