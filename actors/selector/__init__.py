"""Which judgements to buy, and the verdict."""
