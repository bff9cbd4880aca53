"""`share`."""

from typing import Annotated

from typer import Option

from pico_ray.cli.options import Model


def share(
    model: Model,
    to: Annotated[
        str,
        Option(metavar="URI", help="models:/NAME in MLflow's registry, or hf://OWNER/NAME on the Hugging Face Hub."),
    ],
    with_records: Annotated[
        bool, Option("--with-records", help="Upload a tagger of 0.2.0 or earlier, which holds its training records.")
    ] = False,
) -> None:
    """Upload a tagger, and print the MODEL_DIR that others can then use."""
    from pico_ray.tagger.sharing import share_tagger

    print(share_tagger(model, to, with_records))
