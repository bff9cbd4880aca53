"""The tagger folder: safetensors and JSON, with the encoder in Hugging Face's own layout."""

import json
import os
from pathlib import Path
from typing import get_args

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pico_ray import __version__
from pico_ray.config import Config
from pico_ray.errors import UserError
from pico_ray.model.decoder import Decoder
from pico_ray.model.encoders import StockEncoder
from pico_ray.model.loading import load_encoder
from pico_ray.model.network import Network
from pico_ray.ranking.ranker import Ranker
from pico_ray.runtime.files import explain_write_errors, write_json, write_json_lines
from pico_ray.runtime.hardware import choose_device
from pico_ray.runtime.hashing import checksum
from pico_ray.runtime.output_dir import OutputDir
from pico_ray.runtime.paths import TAGGER_FILE
from pico_ray.tagger.locate import locate
from pico_ray.tagger.manifest import FORMAT, read_tagger_manifest
from pico_ray.tagger.tagger import Tagger
from pico_ray.vocabulary import Concept, Vocabulary, stored_concept

_HEAD, _RANKER, _VOCABULARY = "head.safetensors", "ranker.safetensors", "vocabulary.jsonl"


def save_tagger(tagger: Tagger, out: Path) -> None:
    network = tagger.network
    with OutputDir(out).commit(TAGGER_FILE) as folder, explain_write_errors(out):
        tagger.tokenizer.save_pretrained(folder)
        if isinstance(network.encoder, StockEncoder):
            network.encoder.model.save_pretrained(folder)
        own = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith("encoder.model.")}
        save_file(own, folder / _HEAD)
        if tagger.ranker:
            save_file(tagger.ranker.tensors(), folder / _RANKER)
        write_json_lines(folder / _VOCABULARY, (concept.row() for concept in tagger.vocabulary.concepts))
        manifest = {
            "format": FORMAT,
            "written_by": __version__,
            "threshold": tagger.threshold,
            "aspect_thresholds": tagger.aspect_thresholds,
            "outputs": network.outputs,
            "spans": tagger.decoder._asdict() if network.span_head else None,
            "config": network.config.model_dump(),
            "checksums": {path.name: checksum(path) for path in sorted(folder.iterdir())},
        }
        write_json(folder / TAGGER_FILE, manifest)


def load_tagger(location: str | os.PathLike[str], device: str = "auto", precision: str = "auto") -> Tagger:
    if precision not in (precisions := get_args(Config.model_fields["precision"].annotation)):
        raise UserError(f"The precision must be one of {', '.join(precisions)}, not {precision}.")
    folder = locate(location)
    manifest = read_tagger_manifest(folder)
    try:
        # The precision that suited the machine that trained it may be slow on this one.
        config = Config.model_validate(manifest["config"] | {"precision": precision})
        encoder, tokenizer, windower = load_encoder(str(folder), config)
        encoder.freeze()
        spans = manifest.get("spans")
        decoder = Decoder(**{"tidy": False} | (spans or {}))
        vocabulary = Vocabulary(stored_concepts(folder), manifest["outputs"])
        network = Network(encoder, vocabulary.outputs, config, bool(spans))
        loaded = {name: tensor for name, tensor in network.state_dict().items() if name.startswith("encoder.model.")}
        network.load_state_dict(loaded | load_file(folder / _HEAD))
        ranker = (
            Ranker.from_tensors(load_file(folder / _RANKER), vocabulary, bool(spans))
            if _RANKER in manifest["files"]
            else None
        )
    except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"The tagger {location} is damaged: {str(error).splitlines()[0]}") from None
    return Tagger(
        network.to(choose_device(device)).eval(),
        tokenizer,
        windower,
        vocabulary,
        manifest["threshold"],
        ranker,
        manifest["aspect_thresholds"],
        decoder,
    )


def stored_concepts(folder: Path) -> list[Concept]:
    with (folder / _VOCABULARY).open(encoding="utf-8") as lines:
        return [stored_concept(json.loads(line)) for line in lines]
