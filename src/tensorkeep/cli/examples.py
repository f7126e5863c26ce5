"""The examples at the end of each `--help`."""

EXAMPLES = {
    "": ["ls runs/gpt", "show runs/gpt --step best", "convert runs/gpt model.safetensors --select model"],
    "ls": ["ls runs/gpt", "ls runs/gpt --json"],
    "show": ["show runs/gpt", "show runs/gpt --step 10k --stats", "show runs/gpt --key model/head/bias"],
    "diff": ["diff runs/gpt runs/gpt --step 10k --step 20k", "diff a.safetensors b.pt --atol 1e-6"],
    "verify": ["verify runs/gpt", "verify runs/gpt --step latest"],
    "health": ["health runs/gpt", "health runs/gpt --json", "health epoch1.pt epoch2.pt"],
    "report": ["report runs/gpt -o report.html", "report epoch1.pt epoch2.pt"],
    "rollback": [
        "rollback runs/gpt --to last-good",
        "rollback runs/gpt --to 10k --yes",
        "rollback runs/gpt --undo --yes",
    ],
    "convert": [
        "convert runs/gpt model.safetensors --select model --cast bf16",
        "convert runs/gpt export --select model --format huggingface --max-shard-bytes 5GB",
    ],
    "average": [
        "average runs/gpt --last 2 --select model -o mean.safetensors",
        "average epoch1.pt epoch2.pt --weights 1 3 -o mean.pt",
    ],
    "copy": ["copy runs/gpt backup/gpt", "copy runs/gpt best --step best"],
    "prune": ["prune runs/gpt", "prune runs/gpt --keep-last 3 --keep-best loss --yes"],
}


def examples_of(command: str) -> str:
    """Returns the end of a command's help. The whole program's has the name ""."""
    return "examples:\n" + "\n".join(f"  tensorkeep {line}" for line in EXAMPLES[command])
