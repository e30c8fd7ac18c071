"""Tiny models of transformers, and their inputs."""

import os

import pytest
import torch
import transformers

from tests.helpers import calibrated, flat

slow = pytest.mark.skipif(not os.environ.get("FXQUANT_TEST_SLOW"), reason="set FXQUANT_TEST_SLOW=1 to run it")
SIZES = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(cls=transformers.BertForSequenceClassification, **options):
    return cls(transformers.BertConfig(**SIZES, initializer_range=0.2, max_position_embeddings=32, **options)).eval()


def llama(**options):
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.2, tie_word_embeddings=True, **options)
    return transformers.LlamaForCausalLM(config).eval()


def text(count=8, length=8):
    ids = torch.randint(5, 80, (count, length), generator=torch.Generator().manual_seed(count))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(length) < length - torch.arange(count)[:, None] % 3).long(),
    }


def quantized(model, config=None, backend="onnxruntime"):
    return calibrated(model, backend, config, text())


@torch.no_grad()
def output(model):
    return flat(model(**text(3, 6)))[0]
