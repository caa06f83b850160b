"""Train BridgeTower contrastively, on images and their captions."""

import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, BridgeTowerConfig, BridgeTowerForContrastiveLearning

sys.path.append(str(Path(__file__).resolve().parent.parent))
import contrastive

parser = contrastive.parser(__doc__)
parser.add_argument("--model", default="BridgeTower/bridgetower-large-itm-mlm-itc")
args = parser.parse_args()
pairs = contrastive.read_pairs(args.pairs)

torch.manual_seed(args.seed)
if args.pretrained:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = BridgeTowerForContrastiveLearning.from_pretrained(args.model)
else:
    tokenizer = contrastive.word_tokenizer(pairs)
    small = {"hidden_size": 64, "num_hidden_layers": 2}
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "intermediate_size": 128}
    config = BridgeTowerConfig(
        text_config={**small, **text, "num_attention_heads": 2},
        vision_config={**small, "image_size": 16, "patch_size": 4},
        num_attention_heads=2,
        contrastive_hidden_size=32,
        logit_scale_init_value=2.6592,  # CLIP's: a temperature of 0.07
        **small,
    )
    model = BridgeTowerForContrastiveLearning(config)

contrastive.train(args, pairs, model, tokenizer)
