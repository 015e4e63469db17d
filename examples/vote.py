#!/usr/bin/env python3
"""A defence for `method = "command"`: a vote over copies of each text that lack a random fifth of its words."""

import json
import random
import sys

COPIES = 9

for line in sys.stdin:
    job = json.loads(line)
    random.seed(job["seed"])
    fields, texts = job["fields"], job["texts"]
    rows = [texts[start : start + fields] for start in range(0, len(texts), fields)]
    copies = [
        " ".join(word for word in text.split() if random.random() > 0.2)
        for row in rows
        for _ in range(COPIES)
        for text in row
    ]
    print(json.dumps({"queries": copies}), flush=True)
    answers = json.loads(sys.stdin.readline())["probabilities"]
    votes = [[0] * len(job["labels"]) for _ in rows]
    for place, answer in enumerate(answers):
        votes[place // COPIES][answer.index(max(answer))] += 1
    print(json.dumps({"probabilities": votes}), flush=True)
