"""A small variant of each architecture family, with random weights: name -> (model, eval inputs, training inputs)."""

import timm
import torch
import torchvision

TORCHVISION = {
    "classification": """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
        maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5
        squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2""",
    "segmentation": "fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large",
    "detection": """fasterrcnn_mobilenet_v3_large_320_fpn fcos_resnet50_fpn keypointrcnn_resnet50_fpn
        maskrcnn_resnet50_fpn retinanet_resnet50_fpn ssd300_vgg16 ssdlite320_mobilenet_v3_large""",
    "video": "r3d_18 mc3_18 r2plus1d_18 s3d mvit_v2_s swin3d_t",
    "flow": "raft_small",
}
TIMM = """beit_base_patch16_224 botnet26t_256 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto
    convnextv2_atto crossvit_tiny_240 cs3darknet_s davit_tiny deit_tiny_distilled_patch16_224 densenetblur121d
    dla34 dpn68
    edgenext_xx_small efficientformer_l1 efficientformerv2_s0 tf_efficientnet_lite0 mixnet_s efficientvit_b0
    efficientvit_m0 eva02_tiny_patch14_224 fasternet_t0 fastvit_t8 focalnet_tiny_srf gcvit_xxtiny ghostnet_050
    hardcorenas_a hgnetv2_b0 hiera_tiny_224 hrnet_w18_small inception_next_atto inception_v4 levit_128s mambaout_femto
    coatnet_pico_rw_224 poolformer_s12 mixer_s32_224 resmlp_12_224 mobilenetv4_conv_small mobileone_s0 mobilevit_xxs
    mobilevitv2_050 mvitv2_tiny nest_tiny nf_regnet_b0 pit_ti_224 pvt_v2_b0 regnetx_002 repghostnet_050 repvgg_a0
    repvit_m0_9 res2net50_48w_2s resnest14d ecaresnet26t resnetv2_18 rexnet_100 selecsls42 legacy_seresnet18 shvit_s1
    skresnet18 starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 tiny_vit_5m_224 tresnet_m twins_pcpvt_small
    visformer_tiny vit_tiny_patch16_224 ese_vovnet19b_dw xception41 xcit_nano_12_p16_224""".split()  # noqa: SIM905
NAMES = [
    *(f"torchvision:{name}" for names in TORCHVISION.values() for name in names.split()),
    *(f"timm:{name}" for name in TIMM),
    *(f"transformers:{name}" for name in ("bert", "vit", "resnet")),
    *(f"text:{name}" for name in ("gpt2", "gpt_neox", "llama", "opt", "qwen3", "bart", "t5")),
    *(f"speech:{name}" for name in ("wav2vec2", "whisper")),
    *(f"recurrent:{name}" for name in ("LSTM", "GRU")),
]
_SIZES = {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
_TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
_TWO_STACKS = {"d_model": 64, "decoder_start_token_id": 1} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 128))
}
_CLIPS = {"s3d": (16, 224, 224), "mvit_v2_s": (16, 224, 224)}


def build(name):
    source, name = name.split(":")
    builders = {"torchvision": _torchvision, "timm": _timm, "transformers": _transformers}
    model, *inputs = (builders | {"text": _text, "speech": _speech, "recurrent": _recurrent})[source](name)
    return model.eval(), inputs[0], inputs[-1]


def _torchvision(name):
    task = next(task for task, names in TORCHVISION.items() if name in names.split())
    options = {"weights_backbone": None} if task in ("segmentation", "detection") else {}
    options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    if task == "detection":
        options |= {"num_classes": 3} | ({} if name.startswith("ssd") else {"min_size": 96, "max_size": 96})
        options |= (
            {"box_detections_per_img": 4, "rpn_post_nms_top_n_test": 16, "box_batch_size_per_image": 16}
            if "rcnn" in name
            else {}
        )
    model = torchvision.models.get_model(name, **options)
    if task == "detection":
        images = list(torch.rand(2, 3, 96, 96))
        target = {"boxes": torch.tensor([[8.0, 8, 60, 70]]), "labels": torch.tensor([1])}
        target |= {"masks": torch.ones(1, 96, 96, dtype=torch.uint8), "keypoints": torch.full((1, 17, 3), 20.0)}
        return model, (images,), (images, [target, target])
    if task == "flow":
        return model, (torch.randn(1, 3, 128, 128), torch.randn(1, 3, 128, 128), 2)
    if task == "video":
        return model, (torch.randn(1 if name in _CLIPS else 2, 3, *_CLIPS.get(name, (4, 32, 32))),)
    return model, (torch.randn(2, 3, *[_SIZES.get(name, 64)] * 2),)


def _timm(name):
    model = timm.create_model(name)
    config = model.pretrained_cfg
    fixed = config.get("fixed_input_size") or name.startswith(("levit", "tiny_vit", "hiera"))
    return model, (torch.randn(2, *(config["input_size"] if fixed else (3, 96, 96))),)


def _transformers(name):
    import transformers

    if name == "bert":
        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=500, **_SMALL))
        return model, _padded_tokens()
    if name == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, **_SMALL))
    else:
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 2])
        model = transformers.ResNetForImageClassification(config)
    return model, (torch.randn(2, 3, 64, 64),)


def _padded_tokens():
    return torch.randint(500, (2, 32)), (torch.arange(32) < torch.tensor([[32], [20]])).long()


def _text(name):
    import transformers

    sizes = {
        "bart": _TWO_STACKS,
        "t5": {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
        "llama": _SMALL | {"num_key_value_heads": 1},
        "qwen3": _SMALL | {"num_key_value_heads": 1, "head_dim": 32},
        "opt": _SMALL | {"ffn_dim": 128},
    }
    config = transformers.AutoConfig.for_model(name, **sizes.get(name, _SMALL), **_TOKENS)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config), (*_padded_tokens(), torch.randint(500, (2, 8)))
    tokens, mask = _padded_tokens()
    inputs = (tokens, None, mask) if name == "gpt2" else (tokens, mask)  # GPT-2 takes its cache second.
    return transformers.AutoModelForCausalLM.from_config(config), inputs


def _speech(name):
    import transformers

    if name == "whisper":
        config = transformers.WhisperConfig(max_source_positions=32, **_TWO_STACKS, **_TOKENS)
        inputs = torch.randn(2, 80, 64), None, torch.randint(500, (2, 8))
        return transformers.WhisperForConditionalGeneration(config), inputs
    # Its masks in training come from numpy's random numbers, which the sweep does not seed.
    config = transformers.Wav2Vec2Config(conv_dim=[32] * 7, mask_time_prob=0.0, layerdrop=0.0, **_SMALL)
    return transformers.Wav2Vec2ForCTC(config), (torch.randn(2, 8000),)


class _Tagger(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(500, 64), torch.nn.Linear(128, 10)
        self.recurrent = kind(64, 64, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.recurrent(self.embedding(tokens))[0])


def _recurrent(name):
    return _Tagger(getattr(torch.nn, name)), (torch.randint(500, (2, 32)),)
