"""Writing a reply. Read it in this order:

loop.py        prefill, decode, and the loop over ids
choosing.py    from logits to a token: the penalty, logits processors, then the sampler
constraints.py the tokens that a JSON schema allows next
text.py        from ids to text: UTF-8, stop strings and the result
request.py     the keywords of `generate`, and all that one reply needs
scheduler.py   which requests go into each pass
batching.py    many replies at once
prefixes.py    the beginnings that their prompts share
speculation.py several tokens of one reply at once
replies.py     where the model hands over its prompts, and one of the loops above is chosen
"""
