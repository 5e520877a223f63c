"""llama.cpp as a peer, through its own `llama-bench` and `llama-perplexity`."""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LlamaCpp:
    programs: Path
    model: Path
    float_model: Path
    threads: int

    def speed(self, *, prompt: int = 0, steps: int = 0, after: int = 0) -> float:
        """Tokens a second, with its flash attention or without, whichever is faster."""
        sizes = "-p", prompt, "-n", steps, "-d", after
        output = self._run("llama-bench", self.model, *sizes, "-fa", "0,1", "-r", 1, "-o", "json")
        return max(each["avg_ts"] for each in json.loads(output))

    def divergence(self, text: str, window: int, windows: int) -> float:
        """From its own float32, over the second half of each window."""
        with tempfile.TemporaryDirectory() as folder:
            source, logits = Path(folder, "text"), Path(folder, "logits")
            source.write_text(text, encoding="utf-8")
            both = "-f", source, "-c", window, "--chunks", windows, "--kl-divergence-base", logits
            self._run("llama-perplexity", self.float_model, *both)
            output = self._run("llama-perplexity", self.model, *both, "--kl-divergence")
        return float(re.findall(r"Mean +KLD: +(\S+)", output)[0])

    def _run(self, program: str, model: Path, *arguments: object) -> str:
        command = self.programs / program, "-m", model, "-t", self.threads, *arguments
        return subprocess.check_output(
            list(map(str, command)), stderr=subprocess.DEVNULL, text=True
        )
