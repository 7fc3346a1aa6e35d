"""The `tokenizer`, and how to `write` a tokenized corpus into its `storage`."""
