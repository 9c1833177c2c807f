"""Trains a small GPT-2. As a program, it saves in the background and is then killed."""

import os
import signal
import sys

import torch
import transformers

import ferry


class Run:
    def __init__(self, device, seed):
        # Sums depend on the number of threads, and fused attention is not repeatable on a GPU.
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
        config = transformers.GPT2Config(
            **sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager"
        )
        self.device, self.step = device, 0
        self.model = transformers.GPT2LMHeadModel(config).to(device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 6])

    def train_until(self, last):
        while self.step < last:
            tokens = torch.randperm(64).view(4, 16).to(self.device)
            self.model(tokens, labels=tokens).loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.step += 1

    def state(self):
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "random": torch.get_rng_state(),
            "gpu_random": torch.cuda.get_rng_state() if self.device == "cuda" else None,
            "step": self.step,
        }

    def restore(self, path):
        state = ferry.load(path, into=self.state())
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        torch.set_rng_state(state["random"])
        if self.device == "cuda":
            torch.cuda.set_rng_state(state["gpu_random"])
        self.step = state["step"]


if __name__ == "__main__":
    run = Run(sys.argv[2], seed=0)
    for stop in 3, 5:
        run.train_until(stop)
        ferry.save_async(sys.argv[1], run.state())
    os.kill(os.getpid(), signal.SIGKILL)
