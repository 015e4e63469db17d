#!/usr/bin/env python3
"""A defence for `method = "command"`: shortens a run of three equal letters or more to two, as in "gooood"."""

import json
import re
import sys

for line in sys.stdin:
    texts = [re.sub(r"(\w)\1{2,}", r"\1\1", text) for text in json.loads(line)["texts"]]
    print(json.dumps({"texts": texts}), flush=True)
