"""A whole attack in the `command` protocol: it drops the word that helps most, up to three times.

It asks about all its rows in one line, so that they share passes of the model.
"""

import json

rows = json.loads(input())["rows"]
for _ in range(3):
    tries = [
        (row, " ".join(words[:i] + words[i + 1 :]))
        for row in rows
        for words in [row["text"].split()]
        for i in range(len(words))
    ]
    print(json.dumps({"queries": [{"row": row["row"], "text": text} for row, text in tries]}), flush=True)
    for (row, text), answer in zip(tries, json.loads(input())["probabilities"], strict=True):
        if answer and answer[row["label"]] < row["probabilities"][row["label"]]:
            row.update(text=text, probabilities=answer)
    for row in [row for row in rows if row["probabilities"][row["label"]] < max(row["probabilities"])]:
        print(json.dumps({"row": row["row"], "result": row["text"]}), flush=True)
        rows.remove(row)
    if not rows:
        break
for row in rows:
    print(json.dumps({"row": row["row"], "result": None}), flush=True)
