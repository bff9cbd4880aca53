"""The whole pipeline on the example set: `python -m pico_ray.demo --out DIR`. Other options go to `pretrain`."""

import argparse
import json
import subprocess
import sys

from pico_ray.data.examples import write_examples
from pico_ray.runtime.paths import output_path


def main(device: str = "auto") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/demo", help="a folder of its own; an earlier demo there is replaced")
    parser.add_argument("--device", default=device, choices=["auto", "cpu", "cuda"], help="where to train")
    options, for_pretrain = parser.parse_known_args()
    out = output_path(options.out)
    data, encoder, tagger, tagged = out / "examples", out / "encoder", out / "tagger", out / "tagged.jsonl"
    write_examples(data)
    print("The example set is synthetic and model-labelled, so its scores say nothing about real trials.", flush=True)
    training = ["--overwrite", "--set", f"device={options.device}"]
    for command in (
        ["pretrain", "--data", data / "mesh.jsonl", "--out", encoder, *training, *for_pretrain],
        ["finetune", "--train", data / "train.jsonl", "--encoder", encoder, "--out", tagger, *training],
        ["evaluate", tagger, data / "test.jsonl"],
        ["tag", tagger, data / "test.jsonl", "--out", tagged, "--overwrite"],
    ):
        words = list(map(str, command))
        print(f"\n$ pico-ray {' '.join(words)}", flush=True)
        if status := subprocess.call([sys.executable, "-m", "pico_ray", *words]):
            sys.exit(status)
    for record in map(json.loads, tagged.read_text(encoding="utf-8").splitlines()[:3]):
        print(f"\n{record['title']}\n{record['abstract']}")
        for tag in record["pico"]["concepts"]:
            print(
                f"  {tag['aspect']:13} {tag['name']:30} {tag['score']:.2f}  {tag.get('evidence', {}).get('text', '')}"
            )
        for span in record["pico"]["spans"]:
            print(f"  {span['aspect']:13} {'(span)':30} {span['score']:.2f}  {span['text']}")
    from pico_ray.runtime.tracking import how_to_open

    print(f"\n{how_to_open()}")


if __name__ == "__main__":
    main()
