"""The flags that `train`, `eval`, `predict` and `quantize` share for their data."""

import click

from legato.cli import options
from legato.cli.step_flags import stacked
from legato.training.options import BATCH_SIZE

text_flags = stacked(
    click.option(
        "--columns", multiple=True, metavar="ROLE=NAME,...",
        help="A table's columns for text, text_pair, positive, label, messages, prompt and "
        "completion, if named otherwise.",
    ),
    click.option(
        "--tokenizer", type=options.FILE, metavar="FILE",
        help="A tokenizer.json.  [default: the model's own, or the one beside it]",
    ),
    click.option(
        "--max-length", type=int, metavar="N",
        help="In tokens.  [default: the tokenizer's, or 256, or 2,048 for chats]",
    ),
)  # fmt: skip

reading_flags = stacked(
    text_flags,
    click.option(
        "--batch-size", type=int, metavar="N",
        help=f"Over all ranks.  [default: up to {BATCH_SIZE}, or the model's fixed size]",
    ),
)  # fmt: skip

data_flags = stacked(
    click.option(
        "--data", type=options.FILE, required=True,
        help="An .npz or a folder of .npy files; a .csv, .tsv, .json, .jsonl or .parquet table; "
        "a .txt file; or a folder of images with a subfolder for each class.",
    ),
    reading_flags,
    click.option(
        "--teacher", type=options.FILE, metavar="MODEL",
        help="A model whose output gives the labels.",
    ),
)  # fmt: skip
