"""Chat data for SFT: a chat `template` renders a conversation as `samples` with loss masks."""
