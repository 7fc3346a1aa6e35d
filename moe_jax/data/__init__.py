"""From a user's files to batches of tokens. `tokenizing.write_corpus` is the place to start.

Reading: `files` and their `splits` -> `formats` -> `records`, with the `omissions` counted.
Tokenizing: a `tokenizer` takes a text in `pieces`, and a conversation as the samples that `chat`
    makes of it with a `template`, in the `spelling` which that expects.
The corpus: its `storage`, its `flags`, the `held_out` split, `packing`, the batches of `corpus`,
    and the `summary`.
"""
