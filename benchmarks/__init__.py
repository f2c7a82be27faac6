"""mrtree against its peers, and at its limits. Run `python -m benchmarks --help` in the checkout."""
