"""The gated delta rule: the recurrence in the linear-attention layers of hybrid models."""
