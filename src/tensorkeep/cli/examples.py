"""The end of each `--help`: what the command gives, how it fails, and examples."""

_RESULTS = {
    "": "The exit status is 0 for success, 1 for a difference, damage or a bad step, and 2 for a wrong call "
    "or an unreadable path.",
    "ls": "It prints a row for each step, and reads no tensors. A damaged step is listed as such.",
    "show": "It prints a line for each key. It exits with 1 if what it reads is damaged.",
    "diff": "It prints the largest difference of each changed key, and exits with 1 if anything differs.",
    "verify": "It prints a line for each checkpoint, and exits with 1 if any is damaged.",
    "health": "It prints a row for each step and a verdict, and exits with 1 if any is bad or damaged.",
    "report": "It needs the extra `report`. It exits with 0 once the page is written, even if a step is bad.",
    "rollback": "It prints the step that a resume will take. If that is damaged, it only exits with 1.",
    "convert": "It prints what it wrote. If the format cannot hold a value, it only exits with 2.",
    "average": "It prints what it wrote. If the keys or shapes differ, it exits with 2 and writes nothing.",
    "copy": "It skips the steps that DST has. If one is damaged, it copies the others and exits with 1.",
    "prune": "It prints what it deletes and why. If it may not delete a step, it goes on and exits with 2.",
}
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


def ending_of(command: str) -> str:
    """Returns the end of a command's help. The whole program's has the name ""."""
    return f"{_RESULTS[command]}examples:\n" + "\n".join(f"  tensorkeep {line}" for line in EXAMPLES[command])
