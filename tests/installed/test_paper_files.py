"""The scripts that fetch the paper's files, on made-up files in the same formats."""

import io
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import released_prefix
import sst2_data

TREES = """(4 (2 A) (4 (4 Fine) (2 café)))
(2 (2 It) (2 exists))
(0 (1 Dull) (2 (2 -LRB-) (1 (2 very) (2 -RRB-))))
"""
ORDER = "0 dull -lrb- very -rrb-\n1 a fine café\n"
PARAGRAPH = {"context": " So good .", "qas": [{"answers": [{"text": "positive"}]}]}


def test_sentences_keep_their_capitals_and_take_the_usual_order(tmp_path, capsys):
    def fetch(address):
        squad = json.dumps({"data": [{"paragraphs": [PARAGRAPH]}]})
        return {".txt": TREES, ".json": squad}.get(Path(address).suffix, ORDER).encode()

    sst2_data.write(tmp_path, fetch)
    rows = {path.stem: [json.loads(line) for line in path.read_bytes().splitlines()] for path in tmp_path.iterdir()}
    from_trees = [{"text": "Dull ( very )", "label": "negative"}, {"text": "A Fine café", "label": "positive"}]
    from_the_paper = [{"text": " So good .", "label": "positive"}]
    assert rows == {"train": from_trees, "dev": from_trees, "test": from_the_paper, "test-textbugger": from_the_paper}
    assert capsys.readouterr().err.count("is not quite the file of the docs") == 4


def test_a_pickled_prefix_becomes_pefts_tensor(tmp_path):
    prefix, pickled = torch.arange(12.0).view(3, 4), io.BytesIO()
    torch.save(prefix.half().requires_grad_(), pickled, _use_new_zipfile_serialization=False)
    released_prefix.write(tmp_path, lambda _: pickled.getvalue())
    written = load_file(tmp_path / "released.safetensors")["prompt_embeddings"]
    assert written.dtype == torch.float32 and torch.equal(written, prefix)
