"""The layers with 8-bit weights: `Linear` and `Experts`."""
