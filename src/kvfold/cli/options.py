"""The flags that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kvfold.setting import Setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
MODEL_VARIABLE = "KVFOLD_MODEL"
MODEL_HELP = "A folder, a GGUF file, or a name on the Hugging Face Hub, also as owner/repo:Q4_K_M."


def _weights_or_default(context: typer.Context, weights: str | None) -> str | None:
    """The loader takes "auto" for 8 bits on a CPU. `--model` comes first in every command, so it is known by now."""
    is_default = getattr(context.get_parameter_source("model"), "name", None) == "DEFAULT"
    return "auto" if weights is None and is_default else weights


Model = Annotated[str, typer.Option("--model", envvar=MODEL_VARIABLE, help=MODEL_HELP)]
Dtype = Annotated[str, typer.Option("--dtype", help="auto (the checkpoint's), float32, bfloat16 or float16.")]
Device = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, or any other PyTorch device.")]
Weights = Annotated[
    str | None,
    typer.Option(
        "--weights",
        help="int8 or int4: quantise the weights as they load.",
        show_default="as they are; int8 for the default model on a CPU",
        callback=_weights_or_default,
    ),
]
SettingText = Annotated[
    str | None,
    typer.Option("--setting", "-s", help="How the cache is compressed, such as int4+kvzip:0.75.", show_default="int8"),
]
Format = Annotated[
    str, typer.Option("--format", help="exact, int8, int4, int2, fp8_e4m3 or fp8_e5m2; or a pair, KEYS,VALUES.")
]
Evict = Annotated[
    str | None,
    typer.Option("--evict", help="matching (the best), kvzip, keydiff, snapkv, pyramidkv, h2o or streamingllm."),
]
CompressionRatio = Annotated[float | None, typer.Option("--compression-ratio", help="The fraction of tokens to evict.")]
Budget = Annotated[int | None, typer.Option("--budget", help="The most tokens for each KV head, on average.")]
Adaptive = Annotated[bool, typer.Option("--adaptive", help="Let the heads of a layer compete for its tokens.")]
Prune = Annotated[float | None, typer.Option("--prune", help="The fraction of key channels to remove.")]
Latent = Annotated[str | None, typer.Option("--latent", help="Projections that kvfold calibrate has fitted.")]
Store = Annotated[
    str | None,
    typer.Option("--store", help="A folder or fsspec URL for texts that were read.", show_default="your cache folder"),
]
NoStore = Annotated[bool, typer.Option("--no-store", help="Neither reuse nor store what is read.")]
NoDraft = Annotated[bool, typer.Option("--no-draft", help="Do not guess tokens ahead. Answers are the same.")]
Encoding = Annotated[str | None, typer.Option("--encoding", help="Of the input files.", show_default="detected")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", min=1, help="The longest answer.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]

PARTS_OF_A_SETTING = ("format", "evict", "compression_ratio", "budget", "adaptive", "prune", "latent")


def given_flags(context: typer.Context, *names: str) -> list[str]:
    """The flags of those parameters that are on the command line, even if they repeat the default."""
    typed = [name for name in names if getattr(context.get_parameter_source(name), "name", None) == "COMMANDLINE"]
    return [each.opts[0] for each in context.command.params if each.name in typed]


def chosen_setting(context: typer.Context) -> "Setting":
    """From the command's parameter `setting_text`, or else from those that each give a part of a setting."""
    text = context.params["setting_text"]
    if text is not None and (clashing := given_flags(context, *PARTS_OF_A_SETTING)):
        context.fail(f"--setting cannot be combined with {clashing[0]}. Put the whole setting after --setting.")

    from kvfold.setting import Setting

    if text is not None:
        return Setting.parse(text)
    return Setting(**{name: context.params[name] for name in PARTS_OF_A_SETTING if name in context.params})
