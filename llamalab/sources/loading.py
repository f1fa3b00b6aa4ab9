"""`load`: from a source to a model that is ready to run."""

import os

from llamalab import backends, rope
from llamalab._errors import one_of
from llamalab.files.reader import open_gguf
from llamalab.model.cache import require_room, storage_shape
from llamalab.model.config import read_config, with_choices
from llamalab.model.model import Model
from llamalab.model.weights import distinct, in_memory, read_weights
from llamalab.sources.locating import gguf_path


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    backend: str = "auto",
    weights: str = "native",
    context: int | None = None,
    rope_theta: float | None = None,
    rope_scaling: rope.Scaling | None = None,
) -> Model:
    """Load a model.

    source: None for the default model, a GGUF file, a folder of safetensors, "hf://owner/repo" or
        "hf://owner/repo/file.gguf".
    backend: "numpy", "numba", "cuda", or "auto" for the fastest that works here.
    weights: "native" leaves each tensor in the file, in its own type; "f32" expands them all now.
    context: the tokens to make room for. By default the trained length, at most 4096.
    rope_theta, rope_scaling: replace the file's own. `rope.NoScaling()` switches scaling off.
    """
    one_of("backend", backend, backends.NAMES)
    one_of("weights", weights, ("native", "f32"))
    file = open_gguf(gguf_path(source))
    config = with_choices(read_config(file), context, rope_theta, rope_scaling)
    stored = read_weights(file, config)
    require_room(storage_shape(config))
    ready = in_memory(stored, weights == "f32", file.path.name)
    return Model(
        file, config, ready, backends.create(backend, [*distinct(ready).values()], storage_shape(config))
    )
