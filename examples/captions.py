"""Batches for image captioning: each picture, its raw caption, and the same caption as tokens.

    python examples/captions.py captions.json bpe_simple_vocab_16e6.txt.gz

The first argument is a COCO captions file with its images beside it. The second is any `tokenizer`, here CLIP's
merge list.
"""

import argparse

import refold


@refold.register("count_words")
def count_words(caption):
    return len(caption.split())


@refold.register("share_of_longest")
def share_of_longest(counts):
    return counts / counts.max()


def make_recipe(tokenizer):
    return refold.Recipe.from_dict(
        [
            {"resize": {"keys": ["image"], "size": [224, 224]}},
            # One caption feeds several outputs. `caption` itself stays raw, for scoring the model's own captions.
            {"copy": {"caption": ["tokens", "length"]}},
            {"tokenize": {"keys": ["tokens"], "tokenizer": tokenizer}},
            # Your own functions: one for each sample, then one for the whole batch.
            {"map": {"keys": ["length"], "function": "count_words", "dtype": "float32"}},
            {"map": {"keys": ["length"], "function": "share_of_longest", "batch": True}},
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions")
    parser.add_argument("tokenizer")
    arguments = parser.parse_args()

    dataset = refold.open(arguments.captions)
    recipe = make_recipe(arguments.tokenizer).fit(dataset)
    batch, trace = recipe.apply_batch([dataset[index].frame(0) for index in range(min(4, len(dataset)))])
    decoded = recipe.invert({"tokens": batch["tokens"]}, trace)["tokens"]

    print(f"image {batch['image'].shape}, tokens {batch['tokens'].shape}")
    for sample, caption in enumerate(batch["caption"]):
        print(f"\nraw:     {caption}")
        print(f"tokens:  {batch['tokens'][sample][batch['tokens_mask'][sample]].tolist()}")
        print(f"decoded: {decoded[sample]}")
        print(f"length:  {batch['length'][sample]:.0%} of the batch's longest")


if __name__ == "__main__":
    main()
