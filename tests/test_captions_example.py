import json
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/captions.py"


def test_the_example_prints_raw_captions_beside_their_clip_tokens(samples):
    files = [samples / "data/coco/captions.json", samples / "data/clip/bpe_simple_vocab_16e6.txt.gz"]
    printed = subprocess.check_output([sys.executable, EXAMPLE, *files], text=True)
    assert printed.startswith("image (4, 224, 224, 3)")
    assert "100% of the batch's longest" in printed
    shown = dict(re.findall(r"raw: +(.*)\ntokens: +(.*)", printed))
    assert len(shown) == 4
    assert set(shown) <= {entry["caption"] for entry in json.loads(files[0].read_text())["annotations"]}
    cases = json.loads((samples / "vectors/clip_text.json").read_text())["texts"]
    known = {case["text"]: str(case["ids"]) for case in cases if case["text"] in shown}
    assert known
    assert known.items() <= shown.items()
