"""Every feature through each interface, small and large, beside transformers or a limit."""
