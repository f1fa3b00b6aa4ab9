"""The exercises that change the learner's engine: other right answers pass, and near misses do not.

test_learners_engine.py runs their solutions in a real engine, against transformers and the reference.
"""

from types import SimpleNamespace

import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons import lesson16
from llamalab.course.simulations import allocate, window_mask
from llamalab.generation.scheduler import schedule
from tests.exercises.test_every_exercise import defined

RIGHT = "Right on all"
OWN_NORM = "x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5) * "
LISTED_RESULT = "(quantise(weights * factors) / factors).tolist()"
ROW_OF_TILES = "(q[i : i + tile] @ np.asarray(k).T)[:, j : j + tile]"


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("run_block", "my.remember(cache[0], k, start)", "my.remember(cache[0], k, start=start)", RIGHT),
        (
            "run_block",
            "keys, values = my.remember(cache[0], k, start),",
            "cache[0][start : start + len(k)] = k\n    keys, values = cache[0][: start + len(k)],",
            "without `my.remember`",
        ),
        ("run_block", "keys, values))", "cache[0][: start + len(x)], values))", "cannot be sliced"),
        ("run_block", "keys, values))", "keys, cache[1][: start + len(x)]))", "cannot be sliced"),
        ("run_block", "keys, values))", "keys[: start + len(x)], values))", RIGHT),
        ("run_block", "my.head_size", "64", "Use `my.head_size`"),
        ("run_block", 'w["attn_k"].T', 'w["attn_k"]', "each matrix has its `.T`"),
        ("run_block", 'w["attn_output"].T', 'w["attn_output"]', "`attn_output` needs its `.T`"),
        ("run_block", "heads.reshape(len(x), -1)", "heads.reshape(x.shape)", "do not hold `dim` numbers"),
        ("run_block", "heads.reshape(len(x), -1)", "np.hstack(heads.transpose(1, 0, 2))", RIGHT),
        ("run_block", 'x = see("mid", x + heads', 'x += see("attn_out", heads', "It changed `x`"),
        ("run_block", 'return see("out", x +', 'x += 0\n    return see("out", x +', RIGHT),  # its own x
        ("remember_rolling", "    return", "    store.rows[end:] = 0\n    return", "Those slots are free"),
        ("attend_each", "return np.concatenate(results)", "return np.concatenate(results, out=q)", "`q`"),
        (
            "run_block",
            "cache[0], k, start), my.remember(cache[1]",
            "cache[1], k, start), my.remember(cache[0]",
            "keys from `cache[1]`",
        ),
        ("run_block", "my.turn(k, start)", "my.turn(k, 0)", "They need `start` too"),
        (
            "run_block",
            'see("k_rope", my.turn(k, start))\n    keys, values = my.remember(cache[0], k, start),',
            "k\n    keys, values = my.turn(my.remember(cache[0], k, start), 0),",
            "Turn the keys before you remember them",
        ),
        ("run_model", 'my.embed_tokens(weights["token_embd"], ids)', 'weights["token_embd"][ids]', "F16"),
        ("run_block", "my.swiglu(", "(lambda gate, up: gate / (1 + np.exp(-gate)) * up)(", "`my.swiglu`"),
        ("run_block", 'my.norm(x, w["ffn_norm"])', OWN_NORM + 'w["ffn_norm"]', "`my.norm` twice"),
        ("run_block", "my.turn(q, start)", "my.turn(q, 0)", "They need `my.turn` and `start`"),
        (
            "run_block",
            ', start)), see("k_rope", my.turn(k, start',
            ', start + 1)), see("k_rope", my.turn(k, start + 1',
            "past their positions",
        ),
        ("run_block", "q, keys, values))", "q, *((keys, values) if len(x) == 1 else (k, v))))", "cannot see"),
        ("run_model", 'my.norm(x, weights["output_norm"])', OWN_NORM + 'weights["output_norm"]', "`my.norm`"),
        ("run_model", 'my.norm(x, weights["output_norm"])', "x", "after the last block"),
        ("run_model", "my.embed_tokens(", "(lambda t, i: t[i].astype(np.float32))(", "`my.embed_tokens`"),
        ("run_model", "cache[i]", "cache[-i]", "Block 1 must get `cache[1]`"),
        ("run_model", "cache[i]", "cache[0]", "Block 1 must get `cache[1]`"),
        ("run_model", "cache[i]", "cache", "Block 0 must get `cache[0]`"),
        ("run_model", "cache[i]", "(cache[i][0], cache[i][1])", RIGHT),
        (
            "run_block",
            "    heads =",
            "    cache[0][: len(keys)] = keys\n    heads =",
            "without `my.remember`",
        ),
        ("run_model", 'h @ weights["output"].T', '(h @ weights["output"].T).squeeze()', "only one"),
        ("embed_tokens", "[ids]", "[np.array(ids).astype(np.int16)]", "should be"),
        ("remember", "return stored[:end]", "return stored[:end].squeeze()", "should be"),
        ("remember", "] = new", "] = new.astype(np.float16)", "should be"),
        ("embed_tokens", "table[ids].astype(np.float32)", "[np.float32(table[i]) for i in ids]", "one NumPy"),
        ("remember", "return stored[:end]", "return list(stored[:end])", "one NumPy array"),
        ("remember", "stored[:end]", "stored[:end][stored[:end].reshape(end, -1).any(axis=1)]", "should be"),
        ("speak", "break", "step([best], start + len(unread)); break", "when the reply ends"),
        ("remember_rolling", "return store.rows[:end]", "return np.float16(store.rows[:end])", "should be"),
        ("remember_quantised", "store.bits", "4", "a store of 8-bit codes"),
        ("speak", "< max_tokens", "< max_tokens and unread[-1] not in stop_ids", "should be"),
        ("speak", "best in stop_ids", "best in stop_ids or ids[-1] in stop_ids", "should be"),
        ("speak", "step(unread, start)", "abs(step(unread, start))", "should be"),
        ("speak", "[-1].argmax()", ".max(axis=0).argmax()", "only the last row"),
        ("speak", "return reply", "return np.array(reply)", "as a list"),
        ("speak", "best in stop_ids", "best in stop_ids or reply[-1:] == [best]", "should be"),
        ("evict", "excess > 0", "0 < excess < len(cache) - sinks", "need room too"),
        ("quantise_cache", "scales == 0", "scales < 1e-6", "should be"),
        ("quantise_cache", "np.where(scales == 0, 1, scales)", "(scales + 1e-8)", "exactly 0"),
        (
            "remember_rolling",
            "store.rows[store.held : end] = new",
            "store.rows = np.concatenate([store.rows[: store.held], new, store.rows[end:]])",
            "its dtype",
        ),
        (
            "remember_quantised",
            "codes, start, my)",
            "codes, start)",
            "`TypeError: remember_rolling() missing",
        ),
        ("window_mask", "keys < sinks", "(keys < sinks) & (queries >= sinks)", "should be"),
        (
            "remember_rolling",
            "my.evict(store, len(new), store.slots, store.sinks)",
            "store.remove(store.sinks, store.sinks + max(0, store.held + len(new) - store.slots))",
            "`my.evict`",
        ),
        ("remember_rolling", "my.evict(", "store.held + len(new) > store.slots and my.evict(", RIGHT),
        ("quantise_cache", "np.where(scales == 0, 1, scales)", "(scales + 1e-5)", "should be"),
        ("quantise_cache", "np.where(scales == 0, 1, scales)", "np.maximum(scales, 1e-8)", "exactly 0"),
        ("quantise_cache", "scales == 0", "x.sum(axis=-1, keepdims=True) == 0", "should be"),
        ("remember_quantised", "scales, start, my)", "scales, 0, my)", "Pass `start` on"),
        (
            "remember_quantised",
            "codes, scales = my.quantise_cache(new, store.bits)",
            "scales = np.abs(new).max(axis=-1, keepdims=True) / (2 ** (store.bits - 1) - 1)\n"
            "    codes = np.round(new / scales)",
            "`my.quantise_cache`",
        ),
        # An answer from a copy of the lesson whose starter had no check for a full cache.
        ("remember", "end > len(stored)", "False", RIGHT),
        (
            "remember_rolling",
            "store.rows[store.held : end] = new",
            "store.rows = np.concatenate([store.rows[: store.held], new])",
            "must keep all its slots",
        ),
        ("remember_quantised", "all_codes * all_scales", "all_codes, all_scales", "codes times scales"),
        ("embed_tokens", "[ids].astype(np.float32)", ".astype(np.float32)[ids]", RIGHT),
        ("quantise_cache", "axis=-1", "axis=(1, 2)", "heads share a scale"),
        ("quantise_cache", "(2 ** (bits - 1) - 1)", "7", "from `bits`"),
        ("merge", "np.maximum(max_a, max_b)", "np.max([max_a, max_b])", "a max of its own"),
        ("tiled_attention", "scores, -np.inf)", "scores, 0)", "with `-np.inf`"),
        (
            "tiled_attention",
            "q[i : i + tile] @ k[j : j + tile].T",
            "(q @ k[j : j + tile].T)[i : i + tile]",
            "Take the queries in tiles too",
        ),
        (
            "tiled_attention",
            "q[i : i + tile] @ k[j : j + tile].T",
            "np.einsum('qd,kd->qk', q, k[j : j + tile])[i : i + tile]",
            "Take the queries in tiles too",
        ),
        (
            "tiled_attention",
            "q[i : i + tile] @ k[j : j + tile].T",
            "(k[j : j + tile] @ q[i : i + tile].T).T",
            RIGHT,
        ),
        ("tiled_attention", "np.tri(len(scores),", "np.tri(tile,", "the last tile is smaller"),
        (
            "attend_to_cache",
            "    cached =",
            "    split_size = min(split_size, len(q))\n    cached =",
            "too short",
        ),
        ("attend_to_cache", "    cached =", "    split_size = 1\n    cached =", "too short"),
        ("tiled_attention", "    result =", "    tile = 2\n    result =", "too many matrix products"),
        ("tiled_attention", "    result =", "    tile = 1\n    result =", "too many matrix products"),
        ("tiled_attention", "    result =", "    tile = 32\n    result =", "at most 32 queries"),
        ("tiled_attention", "    result =", "    tile = 64\n    result =", "`tile` is 16"),
        (
            "tiled_attention",
            "    result =",
            "    tile = max(1, tile // 2)\n    result =",
            "too many matrix products",
        ),
        (
            "tiled_attention",
            "    result =",
            "    tile = max(1, tile - 1)\n    result =",
            "too many matrix products",
        ),
        ("speak", "< max_tokens", "<= max_tokens", "one token too long"),
        ("evict", "len(cache) + incoming - slots", "cache.held + incoming - cache.slots", RIGHT),
        ("evict", "if excess > 0:", "if (excess := max(0, excess)) >= 0:", RIGHT),
        (
            "remember_rolling",
            "end = store.held + len(new)",
            "store.held = min(start, store.slots - len(new))\n    end = store.held + len(new)",
            "from position 2048",
        ),
        ("merge", "np.maximum", "max", "Python's `max`"),
        ("tiled_attention", "q.shape[1]", "64", "`q.shape[1]`"),
        ("attend_to_cache", "q.shape[1]", "64", "`q.shape[1]`"),
        ("attend_to_cache", "q.shape[1]", "my.head_size", RIGHT),
        ("remember_rolling", "return store.rows[:end]", "return store.rows[: len(store)].copy()", RIGHT),
        (
            "remember_rolling",
            "store.rows[store.held : end]",
            "store.rows[start : start + len(new)]",
            "`start`",
        ),
        ("remember_rolling", "len(new), store.slots", "1, store.slots", "could not broadcast"),
        ("remember_rolling", "store.held = end", "store.held += 1", "It should be"),
        ("remember_quantised", "all_codes * all_scales", "all_scales * all_codes.astype(float)", RIGHT),
        ("remember_quantised", "store.bits", "8", "store.bits"),
        ("remember_quantised", "store.scales, scales", "store.codes, scales", "should be"),
        ("tiled_attention", "accumulator * rescale", "accumulator", "accumulator was not rescaled"),
        ("tiled_attention", "running_sum * rescale", "running_sum", "running sum was not rescaled"),
        (
            "tiled_attention",
            "np.maximum(running_max, scores.max(axis=1, keepdims=True))",
            "np.zeros((len(scores), 1))",
            "Subtract the running max",
        ),
        (
            "attend_to_cache",
            "    cached =",
            "    my.partial_result = lambda scores, v: (\n"
            "        0, (e := np.exp(scores.astype(float))).sum(axis=1, keepdims=True), e @ v\n"
            "    )\n    cached =",
            "nan",
        ),
        ("run_block", "my.attend(q, keys", "my.attend(q * 2 / 64**0.5, keys", "Call `my.attend`"),
        (
            "remember_rolling",
            "store.rows[store.held : end] = new",
            "my.remember(store.rows, new, store.held)",
            RIGHT,
        ),
        ("attend_to_cache", "range(0, cached, split_size)", "reversed(range(0, cached, split_size))", RIGHT),
        ("attend_to_cache", "min(first + split_size, cached)", "first + split_size", "count twice"),
        ("attend_to_cache", "    cached =", "    split_size = len(k)\n    cached =", "at most"),
        ("attend_to_cache", "    cached =", "    split_size = 2\n    cached =", "at most 1"),
        ("attend_to_cache", "    cached =", "    split_size = 4\n    cached =", "at most 2"),
        ("attend_to_cache", "    cached =", "    split_size = len(q)\n    cached =", "at most 2"),
        (
            "attend_to_cache",
            "    scores =",
            "    split_size = -(-cached // split_size)\n    scores =",
            "at most 2",
        ),
        ("attend_to_cache", "q @ k[split].T", "(q @ k.T)[:, split]", "at most `split_size` keys"),
        ("attend_to_cache", "q @ k[split].T", "(q @ np.asarray(k).T)[:, split]", "holds"),
        ("attend_to_cache", "-np.inf", "-1e4", "should be"),
        ("attend_to_cache", "-np.inf", "-1e9", "lower than your mask"),
        (
            "attend_to_cache",
            "    for",
            "    running = my.merge((0, 0, 0), running)\n    for",
            "must start at",
        ),
        ("attend_to_cache", "q @ k[split].T", "q @ k[split].T * q.shape[1] ** 0.5", "cached keys' scores"),
        ("attend_to_cache", "/ running_sum", "/ (running_sum + 1e-6)", "epsilon"),
        ("tiled_attention", "/ running_sum", "/ (running_sum + 1e-6)", "epsilon"),
        ("tiled_attention", "/ running_sum", "* np.exp(-np.log(running_sum))", RIGHT),
        ("attend_to_cache", "-np.inf", "-100", "lower than your mask"),
        (
            "attend_to_cache",
            "    cached =",
            "    split_size = min(split_size, 64)\n    cached =",
            "fewer than 96 keys",
        ),
        (
            "attend_to_cache",
            "first in range(0, cached, split_size):\n"
            "        split = slice(first, min(first + split_size, cached))",
            "split in np.array_split(np.arange(cached), -(-cached // split_size)):",
            "ValueError",
        ),
        ("tiled_attention", "    result =", "    tile *= 2\n    result =", "a tile is too wide"),
        ("allocate", "missing > len(free)", "abs(missing) > len(free)", "has enough blocks already"),
        ("tiled_attention", "scores, -np.inf)", "scores, -1e4)", "should be"),
        ("tiled_attention", "scores, -np.inf)", "scores, -1e9)", "lower than your mask"),
        ("tiled_attention", "scores, -np.inf)", "scores, -1e4)", "lower than your mask"),
        ("tiled_attention", "    result = np", "    tile = min(tile, 64)\n    result = np", "a tile has 96"),
        ("tiled_attention", "scores, -np.inf)", "scores, -1e30)", RIGHT),
        ("tiled_attention", "= -np.inf, 0, 0", "= 0, 0, 0", "must start at"),
        ("tiled_attention", "    return", "    q[:tile] @ k[tile : 2 * tile].T\n    return", "more tiles"),
        ("scale_and_round", "quantise(weights * factors) / factors", LISTED_RESULT, "a list"),
        ("gptq_step", "return result", "return result.tolist()", "a list"),
        ("tiled_attention", "q[i : i + tile] @ k[j : j + tile].T", ROW_OF_TILES, "keeps too much"),
        ("run_block", 'see("k_rope", my.turn(k, start))', 'my.turn(see("k_rope", k), start)', "as `k_rope`"),
        ("run_block", 'see("mid", x + heads', 'x + see("mid", heads', "as `mid`"),
        ("run_block", 'see("out", x + hidden', 'x + see("out", hidden', "as `out`"),
        ("run_model", 'see("output_norm", my.norm(x,', '(my.norm(see("output_norm", x),', "as `output_norm`"),
        ("attend_to_cache", "q = q /", "q /=", "changed its argument `q`"),
        ("attend_each", "np.concatenate(results)", "np.vstack(results)", RIGHT),
        ("attend_each", "np.concatenate(results)", "np.concatenate(results, dtype=float)", "returns F64"),
        ("run_block", "x + hidden @", "np.zeros(x.shape) + x + hidden @", "returns F64"),
        ("run_block", 'return see("out"', 'see("out"', "`return` missing"),
        (
            "run_block",
            'x = see("mid", x + heads',
            'mid = see("mid", x + heads',
            "It should be",
        ),
        ("evict", "if excess > 0:", "if excess > 0 and len(cache) > incoming:", "It should be"),
        ("quantise_cache", "np.where(scales == 0", "np.where(x.max(-1, keepdims=True) == 0", "It should be"),
        (
            "remember_quantised",
            "all_codes * all_scales",
            "(store.codes.rows * store.scales.rows)[: start + len(new)]",
            "a position, and not a slot",
        ),
        (
            "shared_blocks",
            "end >= len(ids)",
            "end + block_size * (ids == text[: len(ids)]) > len(ids)",
            "should be",
        ),
        ("route", "scores >= kth_best", "(scores >= kth_best) & (scores != 0)", "It should be"),
        ("delta_rule", "k[t] @ state", "k[t] @ state / (k[t] @ k[t])", "It should be"),
        (
            "split_mlp",
            '"ffn_down": down}',
            '"ffn_down": down, "ffn_norm": w["ffn_norm"][own]}',
            "needs whole",
        ),
        ("route", "scores >= kth_best", "np.isin(scores, np.sort(scores)[:, -k:])", "It should be"),
        ("run_experts", "shares[:, number])", "shares[:, number] * h.any(axis=1))", "It should be"),
        ("attend_each", "cache[layer][0]", "cache[layer, 0]", "the cache may be a list"),
        ("attend_each", "cache[layer][1]", "cache[layer][0]", "should be"),
        ("attend_each", "v[rows], start", "my.turn(v[rows], start), start", "The values do not"),
        ("attend_each", "first_row += len(ids)", "first_row = len(ids)", "Add up the rows"),
        ("serve", "engine.step(feeds).items()", "reversed(engine.step(feeds).items())", RIGHT),
        ("serve", "if token not in stop_ids:", "if token and token not in stop_ids:", "should be"),
        ("serve", "running[request] = [token]", "running[request] = prompts[request] + [token]", "should be"),
        (
            "serve",
            "scheduler(running_counts, waiting_counts)",
            "running_counts | waiting_counts",
            "one new plan",
        ),
        (
            "serve",
            "running_counts, waiting_counts)",
            "{}, running_counts | waiting_counts)",
            "running after that",
        ),
        ("serve", "running_counts, waiting_counts)", "running, waiting)", "and not the ids"),
        ("serve", "running[request] = running[request][count:]", "del running[request][:count]", "argument"),
        ("serve", "engine.release(request)", "pass", "never freed"),
        ("serve", "logits.argmax()", "logits[-1].argmax()", "one row already"),
        ("paged_gather", "[:tokens]", "[: tokens - 1]", "leave out the last token"),
        ("paged_gather", "[:tokens]", "[: (len(table) - 1) * len(pool[0]) + tokens % len(pool[0])]", "full"),
        (
            "lookup",
            "ids[end - n : end] == ids[-n:]",
            "ids[end - n] == ids[-n] and ids[end - 1] == ids[-1]",
            "should be",
        ),
        ("lookup", "ids[end : end + most]", "ids[:-n][end : end + most]", "may include the last"),
        ("accept_or_resample", "not missing.any()", "(target == draft).any()", "should be"),
        ("accept_or_resample", "not missing.any()", "np.array_equal(target, draft)", RIGHT),
        ("accept_or_resample", "not missing.any()", "chance == 1", "even when the chance is 1"),
        ("accept_or_resample", "not missing.any()", "target[guess] == draft[guess]", "should be"),
        ("accept_or_resample", "not missing.any()", "missing.sum() < 0.01", "should be"),
        ("accept_or_resample", "return chance, target", "return chance, None", "should be"),
        ("accept_or_resample", "return chance, target", "return chance, missing", "should be"),
        ("accept_or_resample", "return chance, target", "return chance, np.ones(3) / 3", "return `target`"),
        ("accept_or_resample", "    if not", "    missing[guess] = 0\n    if not", "should be"),
        (
            "expected_gain",
            "tokens / (1 + guesses * cost)",
            "max(1, tokens / (1 + guesses * cost))",
            "below 1",
        ),
        ("schedule", "(running | waiting)", "{**running, **waiting}", RIGHT),
        ("schedule", "(running | waiting)", "(running.update(waiting) or running)", "argument `running`"),
        (
            "schedule",
            "return plan",
            "[waiting.pop(name, 0) for name in plan]\n    return plan",
            "argument `waiting`",
        ),
        ("schedule", "if len(plan)", "if not name or len(plan)", "should be"),
        ("attend_each", "    return np", "    batch.clear()\n    return np", "The next layer needs it too"),
        ("serve", "token in stop_ids or", "token == min(stop_ids) or", "should be"),
        ("shared_blocks", "ids[:end] != text[:end]", "set(ids[:end]) != set(text[:end])", "should be"),
        ("speculate", "len(reply) < max_tokens", "len(reply) <= max_tokens", "tokens already"),
        ("speculate", "len(reply) < max_tokens", "True", "tokens already"),
        (
            "speculate",
            "token in stop_ids or",
            "token == min(stop_ids & set(new), default=-1) or",
            "should be",
        ),
        ("speculate", "token in stop_ids or", "token == min(stop_ids) or", "stop_ids"),
        (
            "speculate",
            "                return reply",
            "                break",
            "end the loop at a stop token",
        ),
        ("remember_paged", "pool[block, position % block_size]", "pool[block][position % block_size]", RIGHT),
        ("remember_paged", "pool[block, position", "pool[table][table.index(block), position", "a copy"),
        (
            "shared_blocks",
            "ids[:end] != text[:end]",
            "ids[end - block_size : end] != text[:end][-block_size:]",
            RIGHT,
        ),
        ("shared_blocks", "end >= len(ids)", "end > len(ids)", "last token"),
        ("shared_blocks", "end >= len(ids)", "end > len(ids) - (len(ids) < len(text))", "last token"),
        ("serve", "if running[request]:", "if any(running[request]):", "middle of its prompt"),
        (
            "serve",
            "running[request] = waiting.pop(request)",
            "running = {request: waiting.pop(request)} | running",
            "holds up an earlier reply",
        ),
        ("serve", "waiting.pop(request)", "waiting.pop(min(waiting))", "last request first"),
        (
            "serve",
            "engine.step(feeds).items()",
            "zip(list(running), engine.step(feeds).values())",
            "last request first",
        ),
        ("serve", "in running.items()", "in sorted(running.items())", "last request first"),
        ("serve", "running[request][count:]", "running.pop(request)[count:]", "last request first"),
        ("shared_blocks", "end >= len(ids)", "ids[-1] in ids[:end]", "should be"),
        ("attend_each", "keys, values))", "*cache[layer]))", "not a whole store"),
        (
            "remember_paged",
            "my.paged_gather(pool, table, start + len(new))",
            "np.concatenate(pool[table])[: start + len(new)]",
            RIGHT,
        ),
        ("serve", "while running or waiting:", "while waiting:", "ends while requests are running"),
        ("serve", "running or waiting:", "running or 0 in waiting:", "should be"),
        ("remember_paged", "pool.shape[1]", "2", "does not always have 2 slots"),
        ("attend_each", "cache[layer][", "cache[layer][1 - ", "The keys go in `cache[layer][0]`"),
        ("attend_each", "my.turn(q[rows], start)", "my.turn(q[rows], 0)", "with the same `start`"),
        (
            "shared_blocks",
            "ids[:end] != text[:end]",
            "ids[end - 1 : end] != text[end - 1 : end]",
            "should be",
        ),
        ("shared_blocks", "ids[:end] != text[:end]", "ids[:end][: len(text)] != text[:end]", "should be"),
        ("speculate", "logits[len(unread) - 1 :]", "logits[-len(guesses) - 1 :]", RIGHT),
        (
            "speculate",
            "unread, start = ids, 0",
            "unread, start = ids[-1:], len(ids) > 1 and len(step(ids[:-1], 0))",
            RIGHT,
        ),
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[: max_tokens - len(reply) - 1]", RIGHT),
        ("speculate", "draft(ids + reply)", "draft(ids + reply)[:1]", "needless passes"),
        ("speculate", "for token in new:", "for token in new[:1]:", "one token"),
        ("speculate", "verify(logits[len(unread) - 1 :], guesses)", "guesses or [1]", "should be"),
        ("speculate", "len(reply) - 1  #", "len(reply)  #", "one too far"),
        (
            "speculate",
            "if token in stop_ids or len(reply) == max_tokens:",
            "if token in stop_ids or (len(reply) == max_tokens and not stop_ids & set(new)):",
            "after the limit",
        ),
    ],
)
def test_one_change_to_a_solution_is_judged(name, old, new, words):
    source = repr(exercises.solution(name))
    assert old in source
    verdict = exercises.check(name, defined(source.replace(old, new), name))
    assert words in verdict.message
    assert bool(verdict) == (words == RIGHT)


def test_an_online_softmax_that_overflows_only_when_the_max_stays_is_refused():
    def answer(running_max, running_sum, scores):
        if scores.max() < running_max:
            return running_max, running_sum + np.exp(scores).sum() / np.exp(running_max)
        return lesson16.ONLINE_SOFTMAX.solution(running_max, running_sum, scores)

    assert not exercises.check("online_softmax", answer)


@pytest.mark.parametrize("compare", [np.greater, np.greater_equal, np.equal, np.less_equal, np.less])
def test_a_merge_that_keeps_only_one_side_for_some_order_of_maxima_is_refused(compare):
    def answer(a, b):
        return a if compare(a[0], b[0]).all() else lesson16.merge(a, b)

    assert not exercises.check("merge", answer)


@pytest.mark.parametrize(("epsilon", "passes"), [(0, True), (1e-6, False)])
def test_an_online_softmax_may_use_float32_but_no_epsilon(epsilon, passes):
    def answer(*arguments):
        new_max, new_sum = lesson16.ONLINE_SOFTMAX.solution(*map(np.float32, arguments))
        return new_max, new_sum + epsilon

    assert bool(exercises.check("online_softmax", answer)) == passes


def test_splits_are_watched_in_an_answer_that_has_its_own_partial_result():
    def answer(q, k, v, tile, my):
        own = SimpleNamespace(partial_result=lesson16._partial_result, merge=my.merge)
        return lesson16.attend_to_cache(q, k, v, 16, own)

    assert "16 keys at once" in exercises.check("attend_to_cache", answer).message


@pytest.mark.parametrize("number_type", [int, np.uint8, float])
def test_a_window_mask_of_zeros_and_ones_is_refused(number_type):
    verdict = exercises.check("window_mask", lambda *sizes: window_mask(*sizes).astype(number_type))
    assert not verdict
    assert verdict.message.startswith("Return an array of `bool`")


def test_a_window_mask_may_be_lists_of_bool():
    assert exercises.check("window_mask", lambda *sizes: window_mask(*sizes).tolist())


@pytest.mark.parametrize("key", [lambda item: item[0], lambda item: item[1]], ids=["name", "length"])
def test_a_scheduler_that_sorts_the_running_requests_is_told_so(key):
    def answer(running, waiting, *limits):
        return schedule(dict(sorted(running.items(), key=key)), waiting, *limits)

    assert "Do not sort" in exercises.check("schedule", answer).message


def test_a_scheduler_that_limits_only_the_waiting_requests_is_refused():
    def answer(running, waiting, max_seqs, max_tokens):
        return schedule(running, waiting, max(max_seqs, len(running)), max_tokens)

    assert not exercises.check("schedule", answer)


def test_a_loop_may_look_at_the_limit_only_after_each_round():
    source = repr(exercises.solution("speculate")).replace("len(reply) < max_tokens", "True")
    source = source.replace(
        "        unread = [reply",
        "        if len(reply) == max_tokens:\n            break\n        unread = [reply",
    )
    assert exercises.check("speculate", defined(source, "speculate"))


def test_a_loop_that_feeds_the_last_token_of_its_reply_has_a_needless_pass():
    source = repr(exercises.solution("speculate"))
    source = source.replace("\n    return reply", "\n    step(unread, start)\n    return reply")
    assert "'needless passes': True" in exercises.check("speculate", defined(source, "speculate")).message


def test_a_loop_may_draft_for_a_round_that_it_does_not_run():
    source = repr(exercises.solution("speculate")).replace("        guesses = draft(ids + reply)\n", "")
    source = source.replace("    while", "    guesses = draft(ids)\n    while")
    source = source.replace("unread = [reply[-1]]", "unread, guesses = [reply[-1]], draft(ids + reply)")
    assert exercises.check("speculate", defined(source, "speculate"))


def test_an_allocator_with_the_examples_block_size_is_told_so():
    def answer(table, free, tokens, block_size):
        return allocate(table, free, tokens, 4)

    assert "Use `block_size`" in exercises.check("allocate", answer).message


def test_an_allocator_that_needs_a_free_block_is_told_so():
    def answer(table, free, *numbers):
        return bool(free) and allocate(table, free, *numbers)

    assert "even if none is free" in exercises.check("allocate", answer).message


def test_an_allocator_that_mishandles_a_table_with_enough_blocks_is_told_how():
    def refuses(table, free, tokens, block_size):
        return tokens > len(table) * block_size and allocate(table, free, tokens, block_size)

    def slices(table, free, tokens, block_size):
        missing = max(-(-tokens // block_size) - len(table), 0)
        if missing > len(free):
            return False
        table += free[-missing:]
        del free[-missing:]
        return True

    assert "Return `True`" in exercises.check("allocate", refuses).message
    assert "the whole list" in exercises.check("allocate", slices).message


def test_an_answer_that_calls_an_unsolved_one_is_told_which():
    source = (
        "def merge(a, b):\n    raise NotImplementedError\ndef tiled_attention(*_):\n    return merge(1, 2)"
    )
    verdict = exercises.check("tiled_attention", defined(source, "tiled_attention"))
    assert verdict.status == "unsolved"
    assert verdict.message.startswith("It calls `merge`, which is not solved yet")
    assert exercises.check("merge", defined(source, "merge")).message.startswith("Replace the `raise`")


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="older NumPy gives no warning")
def test_codes_that_are_left_unset_are_refused():
    def answer(x, bits):
        scales = np.abs(x).max(axis=-1, keepdims=True) / (2 ** (bits - 1) - 1)
        return np.round(np.divide(x, scales, where=scales != 0)), scales

    assert "without 'out'" in exercises.check("quantise_cache", answer).message
