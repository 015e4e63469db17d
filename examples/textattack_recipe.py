"""Runs a TextAttack recipe as a prefixlab attack.

[attacks.deepwordbug]
method = "command"
command = ["python3", "textattack_recipe.py", "DeepWordBugGao2018"]
"""

import json
import sys
from typing import Any

# Libraries print as they load, and only the protocol may go to standard output.
protocol, sys.stdout = sys.stdout, sys.stderr


def send(message: dict[str, Any]) -> None:
    print(json.dumps(message), file=protocol, flush=True)


class Victim:
    """What TextAttack takes for a model."""

    model = None
    row: dict[str, Any]

    def __call__(self, texts: list[str]) -> list[list[float]]:
        send({"queries": [{"row": self.row["row"], "text": text} for text in texts]})
        # A text past the budget counts as no gain. An exception would lose a success in the same batch.
        return [answer or self.row["probabilities"] for answer in json.loads(input())["probabilities"]]


def main() -> None:
    import textattack

    job, victim = json.loads(input()), Victim()
    attack = getattr(textattack.attack_recipes, sys.argv[1]).build(victim)
    if job["max_queries"]:
        attack.goal_function.query_budget = job["max_queries"]
    for row in job["rows"]:
        victim.row = row
        attack.clear_cache()
        textattack.shared.utils.set_seed((job["seed"] * 1_000_003 + row["row"]) % 2**32)
        text = attack.attack(row["text"], row["label"]).perturbed_text()
        # prefixlab checks for itself whether the text fools the victim.
        send({"row": row["row"], "result": text})


if __name__ == "__main__":
    main()
