"""The flags that several commands share."""

from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Model = Annotated[str, typer.Option("--model", help="A name on the Hugging Face Hub, or a folder.")]
Dtype = Annotated[str, typer.Option("--dtype", help="auto (the checkpoint's), float32, bfloat16 or float16.")]
Device = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, or any other PyTorch device.")]
Format = Annotated[
    str, typer.Option("--format", help="exact, int8, int4, fp8_e4m3 or fp8_e5m2; or a pair, KEYS,VALUES.")
]
Evict = Annotated[
    str | None,
    typer.Option(
        "--evict", help="kvzip (the best for later questions), keydiff, snapkv, pyramidkv, h2o or streamingllm."
    ),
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
Encoding = Annotated[str | None, typer.Option("--encoding", help="Of the input files.", show_default="detected")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", min=1, help="The longest answer.")]
Json = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
