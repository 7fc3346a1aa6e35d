"""From a user's files to batches of tokens. `tokenizing/write.py` is the place to start.

`files` gives records, `conversations` renders the chats among them, `tokenizing` stores them all
as a corpus, and `packing` cuts that into sequences and batches.
"""
