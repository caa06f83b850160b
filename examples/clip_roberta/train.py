"""Train a CLIP vision encoder and RoBERTa as a dual encoder, on images and their captions."""

import sys
from pathlib import Path

import torch
from transformers import (
    AutoTokenizer,
    CLIPVisionConfig,
    RobertaConfig,
    VisionTextDualEncoderConfig,
    VisionTextDualEncoderModel,
)

sys.path.append(str(Path(__file__).resolve().parent.parent))
import contrastive

parser = contrastive.parser(__doc__)
parser.add_argument("--vision-model", default="openai/clip-vit-base-patch32")
parser.add_argument("--text-model", default="FacebookAI/roberta-base")
args = parser.parse_args()
pairs = contrastive.read_pairs(args.pairs)

torch.manual_seed(args.seed)
if args.pretrained:
    tokenizer = AutoTokenizer.from_pretrained(args.text_model)
    model = VisionTextDualEncoderModel.from_vision_text_pretrained(
        args.vision_model, args.text_model
    )
else:
    tokenizer = contrastive.word_tokenizer(pairs)
    small = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    vision = CLIPVisionConfig(image_size=16, patch_size=4, **small)
    text = RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=66, **small)
    config = VisionTextDualEncoderConfig.from_vision_text_configs(vision, text, projection_dim=32)
    model = VisionTextDualEncoderModel(config)

contrastive.train(args, pairs, model, tokenizer)
