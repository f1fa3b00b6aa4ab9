"""Compare llamalab's quantised files with llama.cpp's: their size, their KL divergence and the time taken.

    python tools/compare_quantisers.py FOLDER [--model SOURCE] [--plain FORMAT...] [--calibrated FORMAT...]

It needs llama-quantize and llama-imatrix on PATH. Both quantisers start from the same F16 file, and both
calibrate on the same text. Files that are already in FOLDER are used again, so delete one to make it afresh.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import llamalab
from llamalab import exercises
from llamalab.measure.quality import DEFAULT_WINDOW, score
from llamalab.quantisation.calibration import MOST_TOKENS


def manual_pages() -> list[str]:
    """The openings of the pages of Python's manual, dealt into two texts that share no paragraph."""
    seen: set[str] = set()
    halves: tuple[list[str], list[str]] = ([], [])
    for index, page in enumerate(sorted(topics)):
        paragraphs = [paragraph for paragraph in topics[page].split("\n\n")[:16] if paragraph not in seen]
        seen.update(paragraphs)
        halves[index % 2].extend(paragraphs)
    return ["\n\n".join(half) for half in halves]


def make(target: Path, *command: object) -> Path:
    """Run the command that writes `target`, unless that exists, and say what it cost."""
    if not target.exists():
        began = time.perf_counter()
        with target.with_suffix(".log").open("w") as log:
            process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            target.unlink(missing_ok=True)
            sys.exit(f"{command[0]} failed. See {log.name}.")
        seconds, cpu_seconds = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        print(
            f"{target.name}: {seconds:.0f} s, {cpu_seconds:.0f} s of CPU, {peak:.1f} GB at most", flush=True
        )
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="anything that llamalab loads; by default, the default model")
    parser.add_argument("--plain", nargs="*", default=["q4_0", "q4_k_m", "q5_k_m", "q6_k"])
    parser.add_argument("--calibrated", nargs="*", default=["q4_0", "q4_k_m"])
    parser.add_argument("--windows", type=int, default=6, help="held-out windows of 512 tokens to score")
    arguments = parser.parse_args()

    folder = arguments.folder
    source, text, imatrix = folder / "f16.gguf", folder / "calibration.txt", folder / "imatrix.gguf"
    if not source.exists():
        llamalab.convert(arguments.model, source, "f16")
    calibration, held_out = manual_pages()
    text.write_text(calibration, encoding="utf-8")

    pairs = []
    for dtype in arguments.plain:
        pairs.append((dtype, dtype, [], []))
    for dtype in arguments.calibrated:
        make(imatrix, "llama-imatrix", "-m", source, "-f", text, "-o", imatrix, "-c", 512, "--no-ppl")
        pairs.append((f"{dtype}-calibrated", dtype, ["--imatrix", imatrix], ["--calibration", text]))
    paths = []
    for label, dtype, their_options, our_options in pairs:
        theirs, ours = folder / f"llama.cpp-{label}.gguf", folder / f"llamalab-{label}.gguf"
        convert = sys.executable, "-m", "llamalab", "convert"
        paths.append(make(theirs, "llama-quantize", *their_options, source, theirs, dtype))
        paths.append(make(ours, *convert, source, ours, "--dtype", dtype, *our_options))

    models = [llamalab.load(path, context=DEFAULT_WINDOW) for path in (source, *paths)]
    ids = models[0].tokenizer.encode(held_out)
    starts = range(0, MOST_TOKENS, MOST_TOKENS // arguments.windows)[: arguments.windows]
    sample = [token for start in starts for token in ids[start : start + DEFAULT_WINDOW]]
    for title, tokens in ("Other pages of the manual", sample), ("The course's passage", exercises.passage()):
        scores = score(models, tokens, DEFAULT_WINDOW)[1:]
        print(f"\n{title}, {scores[0].kl.count:,} tokens. KL and MB for llama.cpp, then for llamalab:")
        for index, (label, *_) in enumerate(pairs):
            both = slice(2 * index, 2 * index + 2)
            their_kl, our_kl = (each.kl.mean for each in scores[both])
            sizes = " ".join(f"{path.stat().st_size / 1e6:7.1f}" for path in paths[both])
            print(
                f"{label:18} {their_kl:.4f} {our_kl:.4f}  ratio {our_kl / their_kl:.2f} {sizes}", flush=True
            )


if __name__ == "__main__":
    main()
