"""Runs the product on this machine's GPU, and compares its answers with the CPU's.

`python -m benchmarks.gpu_check [ENCODER_FOLDER]` trains, predicts and resumes the `transformer`
preset, and trains the starter kernel on PyTorch. It needs neither TensorFlow nor a network. Without
a folder, it makes a small encoder with random weights. It exits 1 if the answers differ.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.sample import SAMPLE
from quora_han.models.transformer_torch import seeded_torch, torch, torch_gpu_fault, transformers

STARTER = Path(__file__).parents[1] / "kernel/starter.py"
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}
FOLDS = 3
EPOCHS = 4
# The same weights differ between devices only by rounding, which is float16's on a GPU.
SAME_WEIGHTS_GAP = 0.02
# Two trainings also draw different dropout masks, so only their probabilities' mean gap is small.
TWO_TRAININGS_GAP = 0.08


def random_encoder(folder: Path) -> Path:
    """Save a BERT of two layers that knows the sample's words."""
    texts = " ".join(pd.read_csv(SAMPLE / "train.csv").question_text).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+", texts)))]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    with seeded_torch(0):
        config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=2, **sizes)
        encoder = transformers.BertModel(config)
    encoder.get_input_embeddings().weight.data *= 50  # Or random positions drown the words.
    transformers.logging.disable_progress_bar()
    encoder.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def run(command: list[str], folder: Path, environment: dict[str, str]) -> str:
    """Run a program in `folder`, and return all that it printed. Its failure ends the check."""
    folder.mkdir(exist_ok=True)
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stdout}\nThis failed: {' '.join(command)}")
    return done.stdout


def agree(what: str, ours: Path, theirs: Path, limit: float, by=np.mean) -> bool:
    """Print how far apart two tables' probabilities are, and say whether that is within `limit`."""
    gap = by(np.abs(pd.read_csv(ours).probability - pd.read_csv(theirs).probability).to_numpy())
    verdict = "ok" if gap <= limit else "DIFFERENT"
    print(f"{what}: {by.__name__} gap {gap:.4f}, limit {limit}: {verdict}", flush=True)
    return bool(gap <= limit)


def train_command(encoder: Path, out: str) -> list[str]:
    settings = [f"--set=encoder={encoder}", f"--set=folds={FOLDS}", f"--set=epochs={EPOCHS}"]
    options = ["--sample", "--preset=transformer", "--workers=1", "--no-report", f"--out={out}"]
    return ["-m", "quora_han", "train", *options, *settings]


def kill_after_first_fold(command: list[str], work: Path, out: Path) -> None:
    """Start a training, and kill it as soon as it has saved a fold."""
    with subprocess.Popen([sys.executable, *command], cwd=work, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not any(out.glob("models/*/seed0-fold0.npz")):
            time.sleep(0.01)
        process.kill()


def check_transformer(work: Path, encoder: Path) -> list[bool]:
    """Train on both devices, predict with one run on both, and resume a killed run."""
    for out, environment in (("device", {}), ("cpu", ON_CPU)):
        run(train_command(encoder, out), work, environment)
        metrics = json.loads((work / out / "metrics.json").read_text())
        documents = metrics["rows"]["train"] * (FOLDS - 1) * EPOCHS
        speed = documents / sum(job["seconds"] for job in metrics["jobs"])
        devices = ", ".join({job["device"] for job in metrics["jobs"]})
        print(f"transformer on the {devices}: {speed:,.0f} documents a second", flush=True)
        predict = ["-m", "quora_han", "predict", "device", str(SAMPLE / "test.csv")]
        run([*predict, f"--out={out}.csv"], work, environment)

    kill_after_first_fold(train_command(encoder, "resumed"), work, work / "resumed")
    log = run([*train_command(encoder, "resumed"), "--resume"], work, {})
    resumed = re.search(r"resuming: (\d+) job", log)
    print(f"resumed with {resumed[1] if resumed else 0} of {FOLDS} folds done")
    own = work / "device/oof.csv"
    return [
        bool(resumed),
        agree("trained here and on the CPU", own, work / "cpu/oof.csv", TWO_TRAININGS_GAP),
        agree("one run's answers", work / "device.csv", work / "cpu.csv", SAME_WEIGHTS_GAP, np.max),
        agree("resumed and unbroken", own, work / "resumed/oof.csv", SAME_WEIGHTS_GAP),
    ]


def check_starter(work: Path) -> list[bool]:
    """Train the starter on both devices. Its speed counts the whole script, imports included."""
    if not find_spec("keras"):
        print("starter: NOT RUN, since it needs Keras. Run `pip install keras`.")
        return [False]
    constants = dict(re.findall(r"(?m)^(FOLDS|EPOCHS) = (\d+)", STARTER.read_text("utf-8")))
    passes = (int(constants["FOLDS"]) - 1) * int(constants["EPOCHS"])
    documents = passes * len(pd.read_csv(SAMPLE / "train.csv"))
    on_torch = {"KERAS_BACKEND": "torch", "KAGGLE_INPUT_DIR": str(SAMPLE)}
    tables = []
    for out, environment in (("starter-device", {}), ("starter-cpu", ON_CPU)):
        began = time.monotonic()
        log = run([str(STARTER)], work / out, on_torch | environment)
        speed = documents / (time.monotonic() - began)
        [device] = re.findall(r"on torch, device (\S+)", log)
        print(f"starter on {device}: {speed:,.0f} documents a second", flush=True)
        tables.append(work / out / "oof_probabilities.csv")
    return [agree("starter here and on the CPU", *tables, TWO_TRAININGS_GAP)]


def main(encoder_folder: str = "") -> int:
    if fault := torch_gpu_fault():
        print(f"No GPU is checked: {fault}. Both sides of each comparison are the CPU.")
    else:
        print(f"GPU: {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        encoder = Path(encoder_folder) if encoder_folder else random_encoder(work / "encoder")
        checks = [*check_transformer(work, encoder.resolve()), *check_starter(work)]
    return 0 if all(checks) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
