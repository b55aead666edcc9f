"""Policies by name and fields. Nothing in a file is ever imported or run."""

import dataclasses
import json
from numbers import Integral, Real
from typing import Any

from kvfold.errors import CacheFileError
from kvfold.policies import POLICIES, Policy, ReplayPolicy

_NAMES = {kind: name for name, kind in POLICIES.items()}


def describe_policy(policy: Policy | None) -> dict[str, Any] | None:
    if policy is None:
        return None
    fields = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    description: dict[str, Any] = {"name": policy_name(policy)}
    if type(policy) not in _NAMES:
        description["class"] = type(policy).__name__
    if isinstance(policy, ReplayPolicy) and fields.pop("tokenizer", None) is not None:
        description["instructions"] = policy.fingerprint()
        if (chat := policy.chat_fingerprint()) is not None:
            description["chat"] = chat
    if fields.get("keep_system") is True:  # the first release had no such field, and its store keys must not move
        del fields["keep_system"]
    description["options"] = fields
    return dict(json.loads(json.dumps(description, default=_plain)))


def policy_name(policy: Policy) -> str:
    return _NAMES.get(type(policy), "custom")


def is_built_in(policy: Policy) -> bool:
    return type(policy) in _NAMES


def read_policy(name: str, description: Any, given: Policy | None, tokenizer: Any) -> Policy | None:
    policy = given
    if given is None and description is not None:
        if description["name"] == "custom":
            raise CacheFileError(f"{name} was made with your own policy, {description['class']}. Pass it as evict=.")
        options = dict(description["options"])
        if "instructions" in description:
            if tokenizer is None:
                raise CacheFileError(f"{name} was made by a policy with a tokenizer. Pass that as tokenizer=.")
            options["tokenizer"] = tokenizer
        policy = POLICIES[description["name"]](**options)
    expected = describe_policy(policy)
    if expected and description and "chat" not in description:
        expected.pop("chat", None)
    if expected != description:
        raise CacheFileError(f"{name} was made with another policy or tokenizer: {description!s:.300}. Pass the same.")
    return policy


def _plain(value: Any) -> Any:
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return type(value).__name__
