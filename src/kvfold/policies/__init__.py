"""Policies score tokens or channels. They hold no state and never touch a page."""

from kvfold.policies.base import HeldTokens, Policy, ReplayPolicy
from kvfold.policies.h2o import H2O
from kvfold.policies.keydiff import KeyDiff
from kvfold.policies.kvzip import KVzip
from kvfold.policies.matching import AttentionMatching
from kvfold.policies.pyramidkv import PyramidKV
from kvfold.policies.snapkv import SnapKV
from kvfold.policies.streamingllm import StreamingLLM
from kvfold.policies.think import ThinK

# By the names that the command line uses. The tests run every one.
POLICIES: dict[str, type[Policy]] = {
    policy.__name__.lower(): policy for policy in (SnapKV, H2O, StreamingLLM, PyramidKV, KeyDiff, KVzip)
} | {"matching": AttentionMatching}

__all__ = [
    "H2O",
    "POLICIES",
    "AttentionMatching",
    "HeldTokens",
    "KVzip",
    "KeyDiff",
    "Policy",
    "PyramidKV",
    "ReplayPolicy",
    "SnapKV",
    "StreamingLLM",
    "ThinK",
]
