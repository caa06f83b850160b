"""What the image and caption examples share: their data, their loop and their score."""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar

from paceline.train import Checkpoint, distribute, metric

Pair = tuple[Path | Image.Image, str]

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
MOST_TOKENS = 64
MOST_HELD_OUT = 2000
# What CLIP's vision encoder, and BridgeTower's, were trained with.
MEAN = torch.tensor([0.48145466, 0.4578275, 0.40821073])
DEVIATION = torch.tensor([0.26862954, 0.26130258, 0.27577711])


def parser(description: str) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument(
        "--pairs", type=Path, help="folder of images, each with a NAME.txt beside it"
    )
    flags.add_argument("--pretrained", action="store_true", help="start from the full model")
    flags.add_argument("--steps", type=int, default=600)
    flags.add_argument("--batch-size", type=int, default=64, help="over all workers")
    flags.add_argument("--lr", type=float, help="default: 1e-3, or 2e-5 with --pretrained")
    flags.add_argument("--loader-workers", type=int, default=0, help="for each rank")
    flags.add_argument("--seed", type=int, default=0)
    return flags


def read_pairs(folder: Path | None) -> list[Pair]:
    if folder is None:
        digits = load_digits()
        images = [Image.fromarray((pixels * 255 / 16).astype("uint8")) for pixels in digits.images]
        captions = [f"a handwritten {DIGITS[label]}" for label in digits.target]
        return list(zip(images, captions, strict=True))
    pairs = []
    for path in sorted(folder.rglob("*")):
        caption = path.with_suffix(".txt")
        is_image = path.suffix.lower() in Image.registered_extensions()
        if is_image and not path.name.startswith(".") and caption.is_file():
            pairs.append((path, caption.read_text("utf-8-sig", "replace").strip()))
    if len(pairs) < 10:
        raise SystemExit(f"{folder} has {len(pairs)} images with a NAME.txt beside them. Give 10.")
    return pairs


def word_tokenizer(pairs: list[Pair]) -> PreTrainedTokenizerFast:
    """Whole words, with RoBERTa's special tokens at RoBERTa's numbers."""
    words = sorted({word for _, caption in pairs for word in caption.split()})
    tokens = dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>", *words])
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(tokens)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


class Pairs(Dataset):
    def __init__(self, pairs: list[Pair], tokenizer, size: int) -> None:
        self.pairs, self.tokenizer, self.size = pairs, tokenizer, size

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, str]:
        image, caption = self.pairs[index]
        if isinstance(image, Path):
            image = ImageOps.exif_transpose(Image.open(image))
        square = ImageOps.fit(image.convert("RGB"), (self.size, self.size))
        pixels = (torch.from_numpy(np.array(square)) / 255 - MEAN) / DEVIATION
        return pixels.permute(2, 0, 1), caption

    def collate(self, items: list[tuple[torch.Tensor, str]]) -> dict[str, torch.Tensor]:
        images, captions = zip(*items, strict=True)
        options = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
        text = self.tokenizer(list(captions), return_tensors="pt", **options)
        return {"pixel_values": torch.stack(images), **text}


def prepare(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> None:
    """So that every strategy takes it: nothing unused is trained, and no weight is a scalar."""
    model.logit_scale.data = model.logit_scale.data.reshape(1)
    model(**batch, return_loss=True).loss.backward()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.grad is not None)
    model.zero_grad()


@torch.no_grad()
def retrieval_accuracy(model, held_out: Pairs, batch_size: int, device) -> tuple[float, int]:
    """How often an image's nearest caption is its own, and among how many different ones."""
    images, texts = [], []
    with torch.compiler.set_stance("force_eager"):  # not worth compiling once more
        for batch in DataLoader(held_out, batch_size, collate_fn=held_out.collate):
            output = model(**{name: tensor.to(device) for name, tensor in batch.items()})
            images.append(output.image_embeds)
            texts.append(output.text_embeds)
    captions = [caption for _, caption in held_out.pairs]
    nearest = (torch.cat(images) @ torch.cat(texts).T).argmax(1).tolist()
    right = sum(captions[found] == own for found, own in zip(nearest, captions, strict=True))
    return right / len(captions), len(set(captions))


def train(args: argparse.Namespace, pairs: list[Pair], network, tokenizer) -> None:
    size = network.config.vision_config.image_size
    every = max(5, len(pairs) // MOST_HELD_OUT)
    held_out = Pairs(pairs[::every], tokenizer, size)
    data = Pairs([pair for at, pair in enumerate(pairs) if at % every], tokenizer, size)

    prepare(network.train(), data.collate([data[0], data[1]]))
    model = distribute(network)
    device = next(model.parameters()).device
    lr = args.lr or (2e-5 if args.pretrained else 1e-3)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / args.steps, 1 - step / args.steps)
    )
    checkpoint = Checkpoint(model=model, optimizer=optimizer, schedule=schedule)
    # Whole batches only: a short one has few negatives, and would be compiled anew.
    batch_size = min(args.batch_size, len(data))
    loader = DataLoader(
        data,
        batch_sampler=checkpoint.batches(
            len(data) - len(data) % batch_size, batch_size, seed=args.seed
        ),
        collate_fn=data.collate,
        num_workers=args.loader_workers,
        persistent_workers=args.loader_workers > 0,
    )
    first = dist.get_rank() == 0
    while checkpoint.steps < args.steps:
        for batch in loader:
            inputs = {name: tensor.to(device) for name, tensor in batch.items()}
            loss = model(**inputs, return_loss=True).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            checkpoint.step()
            if checkpoint.steps % 10 == 0:
                metric(loss=loss)
            if first and checkpoint.steps % 50 == 0:
                print(f"step {checkpoint.steps}/{args.steps} loss {loss.item():.3f}")
            if checkpoint.steps >= args.steps:
                break

    accuracy, choices = retrieval_accuracy(model.eval(), held_out, batch_size, device)
    metric(retrieval_accuracy=accuracy)
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=whole)
    if first:
        print(f"retrieval accuracy {accuracy:.4f} among {choices} captions")
        weights["logit_scale"] = weights["logit_scale"].reshape(())
        folder = Path(os.environ.get("PACELINE_OUTPUT_DIR", "outputs"), "model")
        disable_progress_bar()
        network.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)
    dist.barrier()
