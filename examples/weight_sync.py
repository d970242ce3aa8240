"""An FSDP2 trainer fine-tunes SmolLM2, while a transformers server at tp=3 follows its weights.

Usage: python weight_sync.py [--steps N] [--model NAME]

It starts the two as separate jobs. They share only a name, and a folder through which the server
returns what it generated, as the rollouts of reinforcement learning would come back.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtensor.torch  # noqa: F401
from dtensor.sync import Publisher, Subscriber

PROMPT = "The password of the lighthouse is"
LESSON = PROMPT + " purple walrus."
# What each rank of transformers' tensor parallelism holds, as plain tensors.
SERVER_LAYOUT = {
    "mesh": "tp=3",
    "tensors": [
        {"match": "*.o_proj.weight", "placements": ["S(1)"]},
        {"match": "*.down_proj.weight", "placements": ["S(1)"]},
        {"match": "*_proj.weight", "placements": ["S(0)"]},
        {"match": "*", "placements": ["R"]},
    ],
}


def train(arguments: argparse.Namespace, tokenizer: Any) -> None:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    gathered = copy.deepcopy(model)
    for part in [*model.model.layers, model]:
        fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    lesson = tokenizer(LESSON, return_tensors="pt").input_ids

    with Publisher(arguments.folder.name, model.state_dict()) as publisher:
        for step in range(arguments.steps + 1):
            if step > 0:
                model(lesson, labels=lesson).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            publisher.publish(step)

            # Only for the check: weight sync itself gathers nothing.
            whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
            if dist.get_rank() == 0:
                gathered.load_state_dict(whole)
                check_rollout(arguments.folder / str(step), gathered, tokenizer)
            dist.barrier()


def check_rollout(path: Path, gathered: Any, tokenizer: Any) -> None:
    while not path.exists():
        time.sleep(0.05)
    tokens, logits = torch.load(path)
    with torch.no_grad():
        difference = (gathered(tokens).logits - logits).abs().max().item()
    print(f"step {path.name}: {tokenizer.decode(tokens[0])!r}, logits within {difference:.0e}")
    if not difference < 1e-3:
        sys.exit("the server's logits are not the trainer's")


def serve(arguments: argparse.Namespace, tokenizer: Any) -> None:
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, tp_plan="auto"
    )
    prompt = tokenizer(PROMPT, return_tensors="pt")

    with Subscriber(arguments.folder.name, model.state_dict(), layout=SERVER_LAYOUT) as subscriber:
        while subscriber.version != arguments.steps:
            step = subscriber.pull(timeout=600)

            tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)
            with torch.no_grad():
                logits = model(tokens).logits
            if dist.get_rank() == 0:
                torch.save((tokens, logits), arguments.folder / "unfinished")
                (arguments.folder / "unfinished").rename(arguments.folder / str(step))


def start_both() -> int:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            subprocess.Popen(
                [
                    *torchrun,
                    f"--nproc-per-node={ranks}",
                    *sys.argv,
                    "--job",
                    job,
                    "--folder",
                    folder,
                ]
            )
            for job, ranks in [("server", 3), ("trainer", 2)]
        ]
        while None in (statuses := [job.poll() for job in jobs]) and not any(statuses):
            time.sleep(0.1)
        for job in jobs:
            job.terminate()
            job.wait()
    return int(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job is None:
        sys.exit(start_both())
    dist.init_process_group("dtensor")
    (train if arguments.job == "trainer" else serve)(
        arguments, AutoTokenizer.from_pretrained(arguments.model)
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
