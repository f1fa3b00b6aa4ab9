"""The one list of the lessons.

The README's tables and the teacher's guide are written from it, by tools/write_lesson_tables.py. The course
map, the book's contents and grading read it as they run.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# The boxes of the course map.
Topic = Literal[
    "tokenizer", "model", "sampler", "weights", "hardware", "everything", "longer texts", "throughput",
    "changes", "smaller", "more users", "better answers",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Lesson:
    number: str  # two digits
    title: str
    question: str  # what it sets out to answer
    outcome: str  # what a learner can do afterwards
    minutes: int  # for a newcomer, with the exercises
    builds_on: Sequence[str] = ()  # the numbers of the lessons that it needs
    topic: Topic | None = None  # an introduction has no place on the map
    browser_lacks: str = ""  # what some of its cells need, so that they are skipped in a browser

    @property
    def label(self) -> str:
        return f"{self.number} {self.title}"

    @property
    def heading(self) -> str:
        """The notebook's first heading, by which grading recognises a learner's copy."""
        return f"{self.number} · {self.title}"

    @property
    def file_name(self) -> str:
        return re.sub(r"\W+", "-", self.label.lower()) + ".ipynb"


PART_ONE = [
    Lesson(
        number="00",
        title="The maths you need",
        question="What arithmetic is a language model made of?",
        outcome="Use dot products, matrix products, broadcasting and logarithms on real weights, and say "
        "what training did",
        minutes=45,
    ),
    Lesson(
        number="01",
        title="First words",
        question="What happens between a prompt and the next word?",
        outcome="Follow a prompt through tokens, logits and probabilities, and write the autoregressive loop",
        minutes=50,
    ),
    Lesson(
        number="02",
        title="Inside a GGUF file",
        question="What does each byte mean?",
        outcome="Parse a model's file, and account for every byte",
        minutes=70,
        builds_on=["01"],
        topic="weights",
    ),
    Lesson(
        number="03",
        title="Tokens",
        question="How does text become numbers, and where is the chat?",
        outcome="Encode text by BPE, stream whole characters, and explain a chat template",
        minutes=75,
        builds_on=["01"],
        topic="tokenizer",
    ),
    Lesson(
        number="04",
        title="Live generation",
        question="How do scores become text?",
        outcome="Build a sampler, and choose its settings by measurement",
        minutes=90,
        builds_on=["01"],
        topic="sampler",
    ),
    Lesson(
        number="05",
        title="The forward pass",
        question="How do 30 blocks reach a prediction?",
        outcome="Rebuild a block from its matrices, and test what it does by editing activations",
        minutes=80,
        builds_on=["01"],
        topic="model",
    ),
    Lesson(
        number="06",
        title="Attention and the KV cache",
        question="How does a token read the past, and why only once?",
        outcome="Write causal, grouped-query attention, and say what a cache saves and costs",
        minutes=110,  # without its optional part
        builds_on=["05"],
        topic="model",
    ),
    Lesson(
        number="07",
        title="RoPE",
        question="How does rotation encode distance?",
        outcome="Show why scores depend on distance alone, and recognise a wrong theta or pairing",
        minutes=90,
        builds_on=["06"],
        topic="model",
    ),
    Lesson(
        number="08",
        title="Stretching RoPE",
        question="How does a model read past its training length?",
        outcome="Explain why a model fails past its trained length, and read any model's scaling",
        minutes=90,
        builds_on=["07"],
        topic="model",
    ),
    Lesson(
        number="09",
        title="F16 versus F32",
        question="What does half the memory cost?",
        outcome="Decode a float, measure what rounding to 16 bits costs, work out a model's memory, and say "
        "where 16 bits fail",
        minutes=80,
        builds_on=["02"],
        topic="weights",
        browser_lacks="ml_dtypes or a second process",
    ),
    Lesson(
        number="10",
        title="Quantisation",
        question="How few bits are enough?",
        outcome="Pack and unpack blocks, weigh size against KL divergence, and test a mixed recipe on "
        "held-out text",
        minutes=95,
        builds_on=["05", "09"],
        topic="weights",
    ),
    Lesson(
        number="11",
        title="The speed limit",
        question="What bounds tokens per second?",
        outcome="Predict tokens per second from bandwidth, and compile a kernel",
        minutes=90,
        builds_on=["06", "10"],
        topic="hardware",
        browser_lacks="Numba",
    ),
    Lesson(
        number="12",
        title="Kernels on the GPU",
        question="How does the same model run on thousands of threads?",
        outcome="Write CUDA kernels, from a guard to a coalesced matvec, on a GPU or in the simulator",
        minutes=180,
        builds_on=["07", "11"],
        topic="hardware",
        browser_lacks="Numba",
    ),
    Lesson(
        number="13",
        title="Bug clinic",
        question="The text reads well, so is the engine right?",
        outcome="Find an engine's fault from its first divergence, and write the test that catches it",
        minutes=90,
        builds_on=["05", "06", "07"],
        topic="everything",
    ),
    Lesson(
        number="14",
        title="Your own engine",
        question="Can you do it without us?",
        outcome="Run the model from its file with NumPy alone",
        minutes=150,
        builds_on=["02", "03", "13"],
        topic="everything",
    ),
]

PART_TWO = [
    Lesson(
        number="15",
        title="Long texts",
        question="What can a cache forget?",
        outcome="Give their engine a rolling cache and a quantised one, and say what each loses",
        minutes=120,
        builds_on=["06", "10", "14"],
        topic="longer texts",
    ),
    Lesson(
        number="16",
        title="Flash attention",
        question="Must all the scores exist at once?",
        outcome="Give their engine exact attention in tiles, and say what that saves and what it does not",
        minutes=120,
        builds_on=["06", "11", "14"],
        topic="longer texts",
    ),
    Lesson(
        number="17",
        title="Many at once",
        question="Why do more users cost so little?",
        outcome="Write a serving loop for their engine, page its caches and share their prefixes",
        minutes=180,
        builds_on=["06", "11", "14"],
        topic="throughput",
    ),
    Lesson(
        number="18",
        title="Speculative decoding",
        question="Can a guess be free?",
        outcome="Write a speculation loop for their engine, predict when it pays, and keep the engine as "
        "one program",
        minutes=120,
        builds_on=["04", "11", "14"],
        topic="throughput",
        browser_lacks="a second model or a second process",
    ),
    Lesson(
        number="19",
        title="Steering",
        question="How is a model made to comply?",
        outcome="Constrain a reply, steer it with a vector, edit a matrix, and measure the harm of each",
        minutes=75,
        builds_on=["04", "05"],
        topic="changes",
    ),
    Lesson(
        number="20",
        title="From GPT-2 to today",
        question="What changed, and why?",
        outcome="Read a new model's block, write the delta rule, and work out the size of a cache",
        minutes=90,
        builds_on=["07"],
        topic="changes",
        browser_lacks="GPT-2",
    ),
]

PART_THREE = [
    Lesson(
        number="21",
        title="Mixtures of experts",
        question="Who answers each token?",
        outcome="Route tokens to experts, test what a trained mixture's experts do, and say what a batch "
        "costs it",
        minutes=100,
        builds_on=["05", "11"],
        topic="smaller",
        browser_lacks="Granite",
    ),
    Lesson(
        number="22",
        title="Calibrated quantisation",
        question="Which errors matter?",
        outcome="Round a matrix against its real inputs, as AWQ and GPTQ do, and decode FP4",
        minutes=120,
        builds_on=["10"],
        topic="smaller",
    ),
    Lesson(
        number="23",
        title="Serving under load",
        question="When does a server fall over?",
        outcome="Measure latency and goodput under random arrivals, and say what preemption and a prefix "
        "cache change",
        minutes=110,
        builds_on=["17"],
        topic="more users",
    ),
    Lesson(
        number="24",
        title="Several GPUs",
        question="How is a model cut up?",
        outcome="Split a block among devices, write an all-reduce, and work out the link speed at which "
        "that pays",
        minutes=110,
        builds_on=["11", "14"],
        topic="more users",
    ),
    Lesson(
        number="25",
        title="Thinking longer",
        question="Can tokens buy accuracy?",
        outcome="Measure what steps, votes and a verifier add to accuracy, and what they cost in tokens",
        minutes=90,
        builds_on=["04", "17"],
        topic="better answers",
    ),
]

PARTS = {
    "Part one: how a model runs": PART_ONE,
    "Part two: how engines go further": PART_TWO,
    "Part three: today's systems": PART_THREE,
}
LESSONS = [lesson for part in PARTS.values() for lesson in part]
FIRST_LESSON = PART_ONE[1]  # the one before it is optional
